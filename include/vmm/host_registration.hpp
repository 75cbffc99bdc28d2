#pragma once

#include <cstddef>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/driver/driver_owned.hpp"
#include "vmm/device.hpp"

namespace vmm {

/// Pins host memory that the caller owns, so that copies run at link speed and kernels can reach
/// it. The memory must outlive this. On a GPU, destroying it waits for the whole device.
template <Backend B>
class HostRegistration {
 public:
  HostRegistration(const Device<B>& device, void* data, std::size_t size)
      : device_data_(pin(device, static_cast<std::byte*>(data), size)),
        size_(size),
        data_(device, static_cast<std::byte*>(data)) {}

  [[nodiscard]] void* data() const noexcept { return data_.get(); }
  /// The address that kernels use.
  [[nodiscard]] void* device_data() const noexcept { return device_data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  static std::byte* pin(const Device<B>& device, std::byte* data, std::size_t size) {
    if (data == nullptr || size == 0 || size > detail::largest_size) {
      detail::fail(Cause::invalid_argument,
                   "cannot register " + format_size(size) + " at " + detail::format_address(data));
    }
    return B::register_host(device.context(), data, size);
  }

  std::byte* device_data_;
  std::size_t size_;
  detail::DriverOwned<B, std::byte*, &B::unregister_host> data_;
};

}  // namespace vmm
