#pragma once

// What it costs to keep each layer in a given place. These are pure functions.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "vmm/detail/streaming/prefetch_schedule.hpp"
#include "vmm/streaming_options.hpp"

namespace vmm::detail {

/// What is known of one layer.
struct LayerFacts {
  std::size_t size = 0;
  std::size_t image_size = 0;
  // The memory that it takes in each place.
  std::size_t resident_bytes = 0;
  std::size_t device_bytes = 0;
  std::size_t host_bytes = 0;
  double seconds = 0;    ///< Of the work on it.
  std::size_t slot = 0;  ///< Numbered from zero, and below the number of layers.
  bool always_resident = false;
  bool can_stay_in_file = false;
};

struct ModelFacts {
  std::vector<LayerFacts> layers;
  std::size_t table_bytes = 0;  ///< The device memory for the frame table, if any layer streams.
  StreamingSpeeds speeds;
};

struct StreamingPlan {
  std::vector<LayerPlace> places;
  /// The layers in host memory take these in turn. With none, a use copies its own layer.
  std::size_t prefetch_buffers = 0;

  friend bool operator==(const StreamingPlan&, const StreamingPlan&) = default;
};

/// The memory that a plan takes.
struct Footprint {
  std::vector<std::size_t> slot_bytes;
  std::size_t prefetch_buffer_bytes = 0;  ///< Of each.
  bool has_streamed_layers = false;
  std::size_t device_bytes = 0;
  std::size_t host_bytes = 0;
};

inline Footprint footprint_of(const ModelFacts& model, const StreamingPlan& plan) {
  Footprint taken;
  taken.slot_bytes.resize(model.layers.size());
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    const LayerFacts& layer = model.layers[i];
    if (plan.places[i] == LayerPlace::resident) {
      taken.device_bytes += layer.resident_bytes;
      continue;
    }
    taken.has_streamed_layers = true;
    taken.slot_bytes[layer.slot] = std::max(taken.slot_bytes[layer.slot], layer.resident_bytes);
    if (plan.places[i] == LayerPlace::device) taken.device_bytes += layer.device_bytes;
    if (plan.places[i] == LayerPlace::host) {
      taken.host_bytes += layer.host_bytes;
      taken.prefetch_buffer_bytes = std::max(taken.prefetch_buffer_bytes, layer.device_bytes);
    }
  }
  for (const std::size_t bytes : taken.slot_bytes) taken.device_bytes += bytes;
  taken.device_bytes += plan.prefetch_buffers * taken.prefetch_buffer_bytes;
  if (taken.has_streamed_layers) taken.device_bytes += model.table_bytes;
  return taken;
}

/// What crosses the link in one pass.
inline std::size_t copied_bytes(const ModelFacts& model, const StreamingPlan& plan) {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    if (plan.places[i] == LayerPlace::host) bytes += model.layers[i].image_size;
    if (plan.places[i] == LayerPlace::file) bytes += model.layers[i].size;
  }
  return bytes;
}

/// How long a use waits for its slot to be filled, once what is copied ahead has arrived.
inline double fill_seconds(const ModelFacts& model, const StreamingPlan& plan, std::size_t index) {
  const LayerFacts& layer = model.layers[index];
  const auto size = static_cast<double>(layer.size);
  const LayerPlace place = plan.places[index];
  if (place == LayerPlace::resident) return 0;
  if (place == LayerPlace::file) return size / model.speeds.file;
  const double unpacking = size / model.speeds.unpack;
  if (place == LayerPlace::device || plan.prefetch_buffers != 0) return unpacking;
  return std::max(unpacking, static_cast<double>(layer.image_size) / model.speeds.link);
}

/// One step for each layer.
inline std::vector<PassStep> steps_of(const ModelFacts& model, const StreamingPlan& plan) {
  std::vector<PassStep> steps(model.layers.size());
  std::size_t turn = 0;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    steps[i].seconds = fill_seconds(model, plan, i) + model.layers[i].seconds;
    if (plan.places[i] != LayerPlace::host || plan.prefetch_buffers == 0) continue;
    steps[i].bytes = model.layers[i].image_size;
    steps[i].buffer = turn++ % plan.prefetch_buffers;
  }
  return steps;
}

/// Whether a step's copies go to the buffer that it fills its slot from, and so must wait for that.
inline bool overwrites_own_buffer(std::span<const PassStep> steps, std::size_t step,
                                  std::span<const Prefetch> copies) {
  return std::ranges::any_of(
      copies, [&](const Prefetch& copy) { return steps[copy.step].buffer == steps[step].buffer; });
}

/// The time of one pass among many. Each use takes as long as its work or its copies.
inline double pass_seconds(const ModelFacts& model, const StreamingPlan& plan) {
  const std::vector<PassStep> steps = steps_of(model, plan);
  const PrefetchSchedule schedule = schedule_prefetches(steps);
  double seconds = 0;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    double copying =
        overwrites_own_buffer(steps, i, schedule[i]) ? fill_seconds(model, plan, i) : 0;
    for (const Prefetch& copy : schedule[i]) {
      copying += static_cast<double>(copy.bytes.size()) / model.speeds.link;
    }
    seconds += std::max(steps[i].seconds, copying);
  }
  return seconds;
}

}  // namespace vmm::detail
