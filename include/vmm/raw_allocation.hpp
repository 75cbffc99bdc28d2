#pragma once

#include <fcntl.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/device.hpp"

namespace vmm {

template <Backend B>
class Reservation;

namespace detail {
/// Throws unless the device can create physical memory at `Location::host`.
inline void require_offloading(const Capabilities& capabilities) {
  if (capabilities.offloading) return;
  fail(Cause::unavailable,
       "this device cannot map host memory at its own addresses: offloading needs a driver for "
       "CUDA 12.2 or later, or ROCm 7.2 or later");
}
}  // namespace detail

/// Owns physical memory, which has no address until a `Reservation` maps it. The memory goes back
/// to the device when this and all its mappings are gone. Its first contents are unspecified.
template <Backend B>
class RawAllocation {
 public:
  /// Holds nothing.
  RawAllocation() = default;

  /// Rounds `size` up to the device's granularity. Zero gives an empty allocation.
  RawAllocation(const Device<B>& device, std::size_t size, MemoryProperties properties = {}) {
    size = detail::checked_round_up(size, device.granularity(), "create");
    if (size == 0) return;
    if (properties.shareable && !device.capabilities().shareable) {
      detail::fail(Cause::unavailable, "create: this device cannot export memory");
    }
    if (properties.rdma && !device.capabilities().rdma) {
      detail::fail(Cause::unavailable, "create: this device has no RDMA for such memory");
    }
    if (properties.location == Location::host) detail::require_offloading(device.capabilities());
    state_ = std::make_shared<State>(device, size, properties);
    state_->handle = B::create(device.context(), size, properties);
  }

  RawAllocation(RawAllocation&&) noexcept = default;
  RawAllocation& operator=(RawAllocation&&) noexcept = default;
  ~RawAllocation() = default;

  /// Takes a share in memory of `size` bytes that some process exported. `fd` stays the caller's.
  [[nodiscard]] static RawAllocation from_descriptor(const Device<B>& device, int fd,
                                                     std::size_t size) {
    detail::check_aligned(size, device.granularity(), "import");
    if (fd < 0 || size == 0 || size > detail::largest_size) {
      detail::fail(Cause::invalid_argument, "import: the descriptor or the size is invalid");
    }
    RawAllocation imported;
    imported.state_ = std::make_shared<State>(device, size, MemoryProperties{});
    imported.state_->handle = B::import_handle(device.context(), fd, size);
    return imported;
  }

  /// A new close-on-exec descriptor, which keeps the memory alive until the caller closes it.
  [[nodiscard]] int to_descriptor() const {
    if (!properties().shareable) {
      detail::fail(Cause::invalid_state, "export: the memory was not created shareable");
    }
    const int fd = B::export_handle(state_->device.context(), native());
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    return fd;
  }

  [[nodiscard]] std::size_t size() const noexcept { return state_ ? state_->size : 0; }
  [[nodiscard]] MemoryProperties properties() const noexcept {
    return state_ ? state_->properties : MemoryProperties{};
  }
  [[nodiscard]] typename B::Handle native() const noexcept {
    return state_ ? state_->handle.value_or(typename B::Handle{}) : typename B::Handle{};
  }

 private:
  friend class Reservation<B>;

  struct State {
    State(const Device<B>& owner, std::size_t bytes, MemoryProperties made)
        : device(owner), size(bytes), properties(made) {}
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State() {
      if (handle) device.quietly([this, held = *handle] { B::release(device.context(), held); });
    }

    Device<B> device;
    std::size_t size;
    MemoryProperties properties;
    std::optional<typename B::Handle> handle;
  };

  std::shared_ptr<State> state_;
};

}  // namespace vmm
