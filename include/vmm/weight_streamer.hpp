#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/streaming/streamer_impl.hpp"
#include "vmm/layer_use.hpp"
#include "vmm/pausable_arena.hpp"
#include "vmm/streaming_options.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/streaming/streamer_impl-inl.hpp"
#endif

namespace vmm {

/// Runs a model that is larger than its device memory. Each layer has addresses that never change.
/// Those that do not fit share the memory of a slot, so **a layer's bytes are at its addresses only
/// during a `use` of it**. The addresses are read-only, unless the layer is `always_resident`.
///
/// All its device memory is in one tag, which can be paused, resumed and evicted while no layer is
/// in use, but not frozen. Every call is thread-safe, and one that conflicts with another throws
/// `Cause::invalid_state` instead of waiting. It can outlive the arena.
template <Backend B>
class WeightStreamer {
 public:
  /// Takes `layers` in the order in which a pass uses them. It waits for the device, reads them one
  /// at a time, and stays within the budget meanwhile. It throws `OutOfMemory` if they cannot be
  /// made to fit. It never changes what it reads from.
  WeightStreamer(PausableArena<B>& arena, TagName tag, std::span<const StreamedLayer> layers,
                 const StreamingOptions& options = {})
      : impl_(arena.impl(), tag, layers, options) {}

  [[nodiscard]] std::size_t layer_count() const { return impl_.layer_count(); }
  /// A layer's first address, which is a multiple of the device's granularity. Null if it is empty.
  [[nodiscard]] const void* data(std::size_t layer) const { return impl_.data(layer); }
  [[nodiscard]] LayerPlace place(std::size_t layer) const { return impl_.place(layer); }
  [[nodiscard]] StreamingStats stats() const { return impl_.stats(); }

  /// Gives the layer its bytes for the work that is queued on `stream` while the result lives, and
  /// meanwhile copies ahead for the layers that follow. Any order and any streams give the right
  /// bytes; the given order is the fastest. It throws if the tag is paused, or if another layer is
  /// in use in the same slot. The stream must outlive the result.
  ///
  /// It returns at once and can be captured, unless the layer comes from its file. A graph must
  /// hold whole uses, and any number of them.
  [[nodiscard]] LayerUse use(typename B::Stream stream, std::size_t layer) {
    return LayerUse{impl_.use(detail::stream_handle<B>(stream), layer)};
  }

  /// A graph that holds uses writes to the slots. Launch it on `stream` while the result lives, and
  /// it is ordered with the uses and replays on all other streams. This throws if the tag is paused
  /// or a slot is in use. A program with one stream can do without it, between uses.
  [[nodiscard]] LayerUse use_in_replay(typename B::Stream stream) {
    return LayerUse{impl_.use(detail::stream_handle<B>(stream), std::nullopt)};
  }

  /// Copies some of a layer's bytes to host or device memory, and waits for that. It needs no slot,
  /// so it works during any use. It unpacks on the CPU, so a `use` and a copy are much faster.
  void read(void* to, std::size_t layer, std::size_t offset, std::size_t size) const {
    impl_.read(to, layer, offset, size);
  }

  // The next three choose each layer's place anew. They wait for the device, and take no more of
  // its memory than the larger of the old and the new plan. They throw if a layer is in use, if the
  // tag is paused, or if a use has been captured and the plan would change. After a failure the old
  // plan holds. If even that cannot be restored nothing is lost, but `use` throws until one of them
  // has succeeded.

  /// See `StreamingOptions`. The host's budget stays as it is unless one is given.
  void set_budget(std::size_t device_bytes, std::optional<std::size_t> host_bytes = {}) {
    impl_.set_budget(device_bytes, host_bytes);
  }
  /// See `StreamingOptions::layer_seconds`.
  void set_layer_seconds(std::vector<double> seconds) {
    impl_.set_layer_seconds(std::move(seconds));
  }
  /// Calls `pass`, in which each use waits for its stream and is timed, and plans for those times.
  /// Uses in a graph are not timed, and it throws if there are no others.
  void tune(const std::function<void()>& pass) { impl_.tune(pass); }

  /// Says that no graph which has captured a use will be launched again, so the plan may change.
  void forget_graphs() { impl_.forget_graphs(); }

 private:
  detail::StreamerImpl impl_;
};

}  // namespace vmm
