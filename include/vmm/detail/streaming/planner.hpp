#pragma once

// Chooses the place of each layer, as a pure function.
//
// Unpacking costs the device time, and saves less than a third of a bf16 layer. A layer in host
// memory saves all of it, and costs no more time as long as its copy hides behind the work on other
// layers. So the planner tries each number of layers off the device, spread over the time of a
// pass, packs as many of the others as the budget then needs, and compares the times.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/streaming/streaming_plan.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

struct StreamingBudget {
  std::size_t device_bytes = unlimited;
  std::size_t host_bytes = unlimited;
};

inline StreamingPlan all_resident(const ModelFacts& model) {
  return {std::vector(model.layers.size(), LayerPlace::resident), 0};
}

/// The layers that may stream, of those that take at most `largest` bytes.
inline std::vector<std::size_t> streamable_layers(const ModelFacts& model, std::size_t largest) {
  std::vector<std::size_t> found;
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    const LayerFacts& layer = model.layers[i];
    if (!layer.always_resident && layer.size != 0 && layer.resident_bytes <= largest) {
      found.push_back(i);
    }
  }
  return found;
}

/// The smallest budget that has a plan, given enough host memory.
inline std::size_t least_device_bytes(const ModelFacts& model) {
  StreamingPlan plan = all_resident(model);
  const std::size_t whole = footprint_of(model, plan).device_bytes;
  for (const std::size_t i : streamable_layers(model, unlimited)) plan.places[i] = LayerPlace::host;
  return std::min(whole, footprint_of(model, plan).device_bytes);
}

inline void check_device_budget(const ModelFacts& model, std::size_t device_bytes) {
  const std::size_t least = least_device_bytes(model);
  if (device_bytes >= least) return;
  throw OutOfMemory(Resource::quota, "the budget is below the least that these layers need", least,
                    device_bytes);
}

/// One large layer, such as an embedding, makes its slot large. So it can pay to keep all resident
/// that are above some size. These are the sizes to try, the largest first.
inline std::vector<std::size_t> slot_sizes_to_try(const ModelFacts& model) {
  constexpr std::size_t most = 8;
  std::vector<std::size_t> all;
  for (const std::size_t i : streamable_layers(model, unlimited)) {
    all.push_back(model.layers[i].resident_bytes);
  }
  std::ranges::sort(all, std::greater{});
  std::vector<std::size_t> sizes;
  for (const std::size_t size : all) {
    const bool is_distinct = sizes.empty() || size < sizes.back() - sizes.back() / 8;
    if (is_distinct && sizes.size() < most) sizes.push_back(size);
  }
  return sizes;
}

/// Those that packing makes smaller, the best first.
inline std::vector<std::size_t> in_packing_order(const ModelFacts& model,
                                                 std::vector<std::size_t> layers) {
  std::erase_if(layers, [&](std::size_t i) {
    const LayerFacts& layer = model.layers[i];
    return layer.image_size >= layer.size || layer.device_bytes >= layer.resident_bytes;
  });
  std::ranges::sort(layers, {}, [&](std::size_t i) {
    const LayerFacts& layer = model.layers[i];
    const auto saved = static_cast<double>(layer.resident_bytes - layer.device_bytes);
    return std::pair{static_cast<double>(layer.size) / saved, i};
  });
  return layers;
}

/// The part of a layer's image that copies at `rate` bytes a second move during its use.
inline double bytes_during_use(const ModelFacts& model, std::size_t index, double rate) {
  const LayerFacts& layer = model.layers[index];
  const double seconds = layer.seconds + static_cast<double>(layer.size) / model.speeds.unpack;
  return std::min(static_cast<double>(layer.image_size), rate * seconds);
}

/// The steady rate at which `part` of the images of `layers` is copied during their uses.
inline double rate_to_copy(const ModelFacts& model, std::span<const std::size_t> layers,
                           double part) {
  const auto bytes_at = [&](double rate) {
    double bytes = 0;
    for (const std::size_t i : layers) bytes += bytes_during_use(model, i, rate);
    return bytes;
  };
  double too_low = 0;
  double enough = 1e18;
  const double wanted = part * bytes_at(enough);
  for (int step = 0; step < 64; ++step) {
    const double middle = (too_low + enough) / 2;
    (bytes_at(middle) < wanted ? too_low : enough) = middle;
  }
  return enough;
}

/// Puts about `part` of the bytes of `layers` in host memory, and leaves those in their files that
/// it cannot take. They are spread by time, so that the link is as busy in one stretch of the pass
/// as in another.
inline void move_off_device(const ModelFacts& model, std::span<const std::size_t> layers,
                            double part, std::size_t host_bytes, StreamingPlan& plan) {
  const double rate = rate_to_copy(model, layers, part);
  std::size_t taken = 0;
  double due = 0;
  for (const std::size_t i : layers) {
    const auto size = static_cast<double>(model.layers[i].image_size);
    due += bytes_during_use(model, i, rate);
    if (due < size / 2 && part < 1) continue;
    due -= size;
    plan.places[i] = LayerPlace::host;
    taken += model.layers[i].host_bytes;
  }
  for (const std::size_t i : layers) {
    if (taken <= host_bytes) return;
    if (plan.places[i] != LayerPlace::host || !model.layers[i].can_stay_in_file) continue;
    plan.places[i] = LayerPlace::file;
    taken -= model.layers[i].host_bytes;
  }
}

/// Packs the resident ones of `layers` in turn, until the plan fits or none is left.
inline void pack_on_device(const ModelFacts& model, std::span<const std::size_t> layers,
                           std::size_t device_bytes, StreamingPlan& plan) {
  Footprint taken = footprint_of(model, plan);
  if (!taken.has_streamed_layers) taken.device_bytes += model.table_bytes;
  for (const std::size_t i : layers) {
    if (taken.device_bytes <= device_bytes) return;
    if (plan.places[i] != LayerPlace::resident) continue;
    const LayerFacts& layer = model.layers[i];
    const std::size_t slot_growth = excess(layer.resident_bytes, taken.slot_bytes[layer.slot]);
    plan.places[i] = LayerPlace::device;
    taken.slot_bytes[layer.slot] += slot_growth;
    taken.device_bytes += slot_growth + layer.device_bytes - layer.resident_bytes;
  }
}

/// Calls `visit(plan)` with each plan that is worth comparing. Not all of them fit the budget.
template <class Visit>
void for_each_candidate(const ModelFacts& model, StreamingBudget budget, Visit visit) {
  constexpr std::size_t most_counts = 64;
  constexpr std::size_t most_prefetch_buffers = 2;
  for (const std::size_t largest : slot_sizes_to_try(model)) {
    const std::vector<std::size_t> layers = streamable_layers(model, largest);
    const std::vector<std::size_t> to_pack = in_packing_order(model, layers);
    const std::size_t counts = std::min(layers.size(), most_counts);
    for (std::size_t n = 0; n <= counts; ++n) {
      StreamingPlan spread = all_resident(model);
      const double part = static_cast<double>(n) / static_cast<double>(counts);
      move_off_device(model, layers, part, budget.host_bytes, spread);
      const auto in_host = std::ranges::count(spread.places, LayerPlace::host);
      const auto buffers = std::min(static_cast<std::size_t>(in_host), most_prefetch_buffers);
      for (; spread.prefetch_buffers <= buffers; ++spread.prefetch_buffers) {
        StreamingPlan plan = spread;
        pack_on_device(model, to_pack, budget.device_bytes, plan);
        visit(std::move(plan));
      }
    }
  }
}

/// Of the plans that are within 1% of the fastest, the one that takes the least host memory. Throws
/// `OutOfMemory` if none fits.
inline StreamingPlan choose_plan(const ModelFacts& model, StreamingBudget budget) {
  StreamingPlan whole = all_resident(model);
  if (footprint_of(model, whole).device_bytes <= budget.device_bytes) return whole;
  check_device_budget(model, budget.device_bytes);

  struct Candidate {
    StreamingPlan plan;
    double seconds;
    std::size_t host_bytes;
  };
  std::vector<Candidate> fitting;
  std::size_t least_host_bytes = unlimited;
  for_each_candidate(model, budget, [&](StreamingPlan plan) {
    const Footprint taken = footprint_of(model, plan);
    if (taken.device_bytes > budget.device_bytes) return;
    least_host_bytes = std::min(least_host_bytes, taken.host_bytes);
    if (taken.host_bytes > budget.host_bytes) return;
    const double seconds = pass_seconds(model, plan);
    fitting.push_back({std::move(plan), seconds, taken.host_bytes});
  });
  if (fitting.empty()) {
    throw OutOfMemory(Resource::host, "keep the layers that the device has no room for",
                      least_host_bytes, budget.host_bytes);
  }
  const double allowed = 1.01 * std::ranges::min_element(fitting, {}, &Candidate::seconds)->seconds;
  std::erase_if(fitting, [&](const Candidate& candidate) { return candidate.seconds > allowed; });
  const auto by_host_bytes = [](const Candidate& c) { return std::pair{c.host_bytes, c.seconds}; };
  return std::ranges::min_element(fitting, {}, by_host_bytes)->plan;
}

}  // namespace vmm::detail
