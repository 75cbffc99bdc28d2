#pragma once

#include <memory>
#include <utility>

#include "vmm/backend/backend.hpp"

namespace vmm {

template <Backend B>
class WeightStreamer;

namespace detail {

/// A use that has begun. Destroying it ends it, and reports a failure to the device's handler.
class OpenUse {
 public:
  virtual ~OpenUse() = default;
  virtual void end() = 0;
};

}  // namespace detail

/// Keeps a layer's bytes at its addresses, for the work that is queued on one stream meanwhile. It
/// can end on any thread, unless that is a per-thread default stream. It can outlive its streamer,
/// whose memory it then keeps.
class [[nodiscard]] LayerUse {
 public:
  /// Holds nothing.
  LayerUse() = default;

  explicit operator bool() const noexcept { return use_ != nullptr; }

  /// Ends it now, without waiting. Unlike the destructor this throws if the driver fails, and the
  /// use has ended all the same.
  void end() {
    if (const std::unique_ptr<detail::OpenUse> use = std::move(use_)) use->end();
  }

 private:
  template <Backend B>
  friend class WeightStreamer;

  explicit LayerUse(std::unique_ptr<detail::OpenUse> use) noexcept : use_(std::move(use)) {}

  std::unique_ptr<detail::OpenUse> use_;
};

}  // namespace vmm
