#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/layer_use.hpp"
#include "vmm/streaming_options.hpp"

namespace vmm::detail {

class StreamerState;

/// What a `WeightStreamer` forwards to: see there.
class StreamerImpl {
 public:
  StreamerImpl(const ArenaImpl& arena, std::string_view tag, std::span<const StreamedLayer> layers,
               const StreamingOptions& options);
  StreamerImpl(StreamerImpl&&) noexcept = default;
  StreamerImpl& operator=(StreamerImpl&&) noexcept = default;
  ~StreamerImpl() = default;

  [[nodiscard]] std::size_t layer_count() const;
  [[nodiscard]] const void* data(std::size_t layer) const;
  [[nodiscard]] LayerPlace place(std::size_t layer) const;
  [[nodiscard]] StreamingStats stats() const;

  /// With no layer, it is for a replay.
  [[nodiscard]] std::unique_ptr<OpenUse> use(StreamHandle stream,
                                             std::optional<std::size_t> layer) const;
  void read(void* to, std::size_t layer, std::size_t offset, std::size_t size) const;

  void set_budget(std::size_t device_bytes, std::optional<std::size_t> host_bytes) const;
  void set_layer_seconds(std::vector<double> seconds) const;
  void tune(const std::function<void()>& pass) const;
  void forget_graphs() const;

 private:
  /// Throws if this was moved from, or the device cannot be used.
  [[nodiscard]] StreamerState& state() const;

  std::shared_ptr<StreamerState> state_;
};

}  // namespace vmm::detail
