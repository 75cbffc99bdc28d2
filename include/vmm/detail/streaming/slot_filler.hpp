#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "vmm/detail/streaming/layer_store.hpp"
#include "vmm/detail/streaming/streaming_plan.hpp"

namespace vmm::detail {

/// Queues the copies and kernels of one plan, on the streams that it is given. Not thread-safe.
class SlotFiller {
 public:
  /// The plan has been applied to `store`.
  SlotFiller(const AnyDevice& device, const LayerStore& store, const ModelFacts& model,
             const StreamingPlan& plan)
      : device_(device),
        store_(store),
        steps_(steps_of(model, plan)),
        forwards_(schedule_prefetches(steps_)),
        backwards_(schedule_backwards(steps_)),
        plain_contents_(plan.prefetch_buffers) {}

  /// The copies for a use to start. They are for the layers below it if the last use was of the
  /// layer above, as in a backward pass.
  [[nodiscard]] std::span<const Prefetch> prefetches_of_next_use(std::size_t layer) {
    const bool goes_backwards = std::exchange(last_layer_, layer) == layer + 1 && steps_.size() > 2;
    return (goes_backwards ? backwards_ : forwards_)[layer];
  }

  [[nodiscard]] bool must_fill_first(std::size_t layer, std::span<const Prefetch> copies) const {
    return overwrites_own_buffer(steps_, layer, copies);
  }

  void prefetch(std::span<const Prefetch> copies, StreamHandle stream) {
    for (const Prefetch& copy : copies) {
      const StoredLayer& layer = store_.layers()[copy.step];
      const Range bytes = layer.image().to_prefetch(copy.bytes);
      const std::size_t known = plain_bytes_in_buffer(copy.step);
      PlainContents& contents = plain_contents_[*steps_[copy.step].buffer];
      contents = {};
      queue_copy(buffer_of(copy.step), layer.host_image().data(), bytes, stream);
      contents = {copy.step, bytes.begin <= known ? std::max(known, bytes.end) : known};
    }
  }

  /// For a layer in device or host memory.
  void fill(std::size_t index, StreamHandle stream, bool is_captured) const {
    const StoredLayer& layer = store_.layers()[index];
    if (layer.image().is_packed()) return store_.queue_unpacking(index, buffer_of(index), stream);
    const std::size_t prefetched = is_captured ? 0 : plain_bytes_in_buffer(index);
    queue_copy(layer.slot(), buffer_of(index), {0, prefetched}, stream);
    queue_copy(layer.slot(), layer.host_image().data(), {prefetched, layer.size()}, stream);
  }

 private:
  /// A prefetch buffer starts with this many bytes of a layer. Without kernels to check stamps,
  /// this is all that says so. It stays true because graphs then leave the buffers alone.
  struct PlainContents {
    std::size_t layer = 0;
    std::size_t bytes = 0;
  };

  static PrefetchSchedule schedule_backwards(std::vector<PassStep> steps) {
    std::ranges::reverse(steps);
    PrefetchSchedule schedule = schedule_prefetches(steps);
    std::ranges::reverse(schedule);
    for (std::vector<Prefetch>& copies : schedule) {
      for (Prefetch& copy : copies) copy.step = steps.size() - 1 - copy.step;
    }
    return schedule;
  }

  /// Null if the layer has none.
  [[nodiscard]] std::byte* buffer_of(std::size_t layer) const {
    const std::optional<std::size_t> buffer = steps_[layer].buffer;
    return buffer ? store_.prefetch_buffer(*buffer) : nullptr;
  }

  [[nodiscard]] std::size_t plain_bytes_in_buffer(std::size_t layer) const {
    const std::optional<std::size_t> buffer = steps_[layer].buffer;
    return buffer && plain_contents_[*buffer].layer == layer ? plain_contents_[*buffer].bytes : 0;
  }

  void queue_copy(std::byte* to, const std::byte* from, Range bytes, StreamHandle stream) const {
    if (bytes.empty()) return;
    AnyBackend::copy(device_.context(), to + bytes.begin, from + bytes.begin, bytes.size(), stream);
  }

  const AnyDevice& device_;
  const LayerStore& store_;
  const std::vector<PassStep> steps_;
  const PrefetchSchedule forwards_;
  const PrefetchSchedule backwards_;
  std::vector<PlainContents> plain_contents_;
  std::size_t last_layer_ = 0;
};

}  // namespace vmm::detail
