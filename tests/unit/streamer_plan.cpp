// The pure functions behind a streamer: where the layers go, and when they are copied.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <random>
#include <vector>

#include "support/errors.hpp"
#include "vmm/detail/streaming/planner.hpp"
#include "vmm/detail/streaming/use_sequence.hpp"

namespace vmm::detail {
namespace {

LayerFacts bf16_layer(std::size_t size, double seconds) {
  const std::size_t image = size / 100 * 68;
  return {size, image, size, image, image, seconds};
}

/// Forty layers of 650 MiB.
ModelFacts language_model(double seconds) {
  return {std::vector(40, bf16_layer(650_MiB, seconds)), 4_MiB, {52e9, 1e12, 5e9}};
}

constexpr std::size_t language_model_bytes = 40 * 650_MiB;

std::size_t count_in(const StreamingPlan& plan, LayerPlace place) {
  return static_cast<std::size_t>(std::ranges::count(plan.places, place));
}

TEST_CASE("a model that fits its budget is planned resident, and takes nothing more") {
  const ModelFacts model = language_model(0.01);
  const StreamingPlan plan = choose_plan(model, {language_model_bytes});
  CHECK(count_in(plan, LayerPlace::resident) == 40);
  CHECK(footprint_of(model, plan).device_bytes == language_model_bytes);
}

TEST_CASE("long work on each layer hides its copy, and short work has layers packed instead") {
  const StreamingBudget budget{language_model_bytes * 10 / 13};
  const ModelFacts prefill = language_model(0.01);
  const ModelFacts decode = language_model(0.0003);
  const StreamingPlan for_prefill = choose_plan(prefill, budget);
  const StreamingPlan for_decode = choose_plan(decode, budget);

  CHECK(count_in(for_prefill, LayerPlace::resident) > 20);
  CHECK(pass_seconds(prefill, for_prefill) < 1.03 * 40 * 0.01);
  CHECK(count_in(for_decode, LayerPlace::device) > 20);
  CHECK(pass_seconds(decode, for_decode) < pass_seconds(decode, for_prefill) / 2);
}

TEST_CASE("a layer that is much larger than the others stays resident, for a smaller slot") {
  ModelFacts model = language_model(0.01);
  model.layers[20] = bf16_layer(4_GiB, 0.01);
  CHECK(choose_plan(model, {22_GiB}).places[20] == LayerPlace::resident);
  CHECK(choose_plan(model, {least_device_bytes(model)}).places[20] == LayerPlace::host);
}

TEST_CASE("layers of two sizes keep the link busy through the whole pass") {
  ModelFacts model{std::vector(19, bf16_layer(648_MiB, 0.0033)), 4_MiB, {45e9, 1.2e12, 5e9}};
  model.layers.resize(57, bf16_layer(270_MiB, 0.0029));
  const StreamingPlan plan = choose_plan(model, {(19 * 648_MiB + 38 * 270_MiB) / 3});
  const double copying = static_cast<double>(copied_bytes(model, plan)) / model.speeds.link;
  CHECK(pass_seconds(model, plan) < 1.1 * copying);
}

TEST_CASE("a layer's time includes its launches only if the device falls behind them") {
  CHECK(work_seconds(0.003, 0.0015) == 0.003);
  CHECK(work_seconds(0.001, 0.00002) < 0.0001);
}

TEST_CASE("files take only the layers that host memory has no room for") {
  ModelFacts model = language_model(0.01);
  CHECK_OUT_OF(choose_plan(model, {8_GiB, 4_GiB}), Resource::host);
  for (LayerFacts& layer : model.layers) layer.can_stay_in_file = true;
  CHECK(count_in(choose_plan(model, {8_GiB}), LayerPlace::file) == 0);
  const StreamingPlan plan = choose_plan(model, {8_GiB, 4_GiB});
  CHECK(count_in(plan, LayerPlace::host) == 4_GiB / model.layers[0].host_bytes);
  CHECK(count_in(plan, LayerPlace::file) != 0);
}

ModelFacts random_model(std::mt19937_64& random) {
  ModelFacts model{{}, 2_MiB, {1e9 * static_cast<double>(1 + random() % 60), 5e11, 1e9}};
  model.layers.resize(1 + random() % 14);
  for (LayerFacts& layer : model.layers) {
    layer.size = random() % 8 == 0 ? 0 : 1 + random() % 200_MiB;
    layer.image_size = layer.host_bytes = 32 + layer.size / 100 * (20 + random() % 82);
    layer.resident_bytes = round_up(layer.size, 4_MiB);
    layer.device_bytes = round_up(layer.image_size, 2_MiB);
    layer.seconds = 1e-3 * static_cast<double>(random() % 5);
    layer.slot = random() % std::min<std::size_t>(2, model.layers.size());
    layer.always_resident = random() % 6 == 0;
  }
  return model;
}

TEST_CASE("every budget from the least one up has a plan that fits it") {
  std::mt19937_64 random{7};
  for (int trial = 0; trial < 100; ++trial) {
    const ModelFacts model = random_model(random);
    const std::size_t least = least_device_bytes(model);
    if (least != 0) CHECK_OUT_OF(choose_plan(model, {least - 1}), Resource::quota, "the least");
    for (const std::size_t budget : {least, least + random() % 600_MiB}) {
      const StreamingPlan plan = choose_plan(model, {budget});
      CHECK(footprint_of(model, plan).device_bytes <= budget);
      for (std::size_t i = 0; i < plan.places.size(); ++i) {
        if (model.layers[i].always_resident) CHECK(plan.places[i] == LayerPlace::resident);
      }
    }
  }
}

TEST_CASE("from the second pass on, each layer is whole in its prefetch buffer when it is used") {
  std::mt19937_64 random{8};
  for (int trial = 0; trial < 200; ++trial) {
    const ModelFacts model = random_model(random);
    StreamingPlan plan{{}, 1 + random() % 2};
    while (plan.places.size() < model.layers.size()) {
      plan.places.push_back(random() % 2 == 0 ? LayerPlace::host : LayerPlace::resident);
    }
    const std::vector<PassStep> steps = steps_of(model, plan);
    const PrefetchSchedule schedule = schedule_prefetches(steps);

    std::vector<Prefetch> buffers(plan.prefetch_buffers);
    std::size_t copied = 0;
    for (std::size_t use = 0; use < 3 * steps.size(); ++use) {
      const std::size_t i = use % steps.size();
      if (use >= 2 * steps.size() && steps[i].buffer) {
        REQUIRE(buffers[*steps[i].buffer].step == i);
        REQUIRE(buffers[*steps[i].buffer].bytes == Range{0, steps[i].bytes});
      }
      for (const Prefetch& copy : schedule[i]) {
        Prefetch& held = buffers.at(steps[copy.step].buffer.value_or(unlimited));
        const bool goes_on = held.step == copy.step && held.bytes.end == copy.bytes.begin;
        held = {copy.step, {goes_on ? held.bytes.begin : copy.bytes.begin, copy.bytes.end}};
        copied += copy.bytes.size();
      }
    }
    CHECK(copied == 3 * copied_bytes(model, plan));
  }
}

}  // namespace
}  // namespace vmm::detail
