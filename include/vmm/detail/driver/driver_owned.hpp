#pragma once

#include <utility>

#include "vmm/device.hpp"

namespace vmm::detail {

/// Owns a pointer-like driver object, which `Destroy` takes back.
template <Backend B, class T, auto Destroy>
class DriverOwned {
 public:
  DriverOwned(const Device<B>& device, T object) noexcept : device_(device), object_(object) {}
  DriverOwned(DriverOwned&& other) noexcept
      : device_(other.device_), object_(std::exchange(other.object_, nullptr)) {}
  DriverOwned& operator=(DriverOwned other) noexcept {
    std::swap(device_, other.device_);
    std::swap(object_, other.object_);
    return *this;
  }
  ~DriverOwned() {
    if (object_) device_.quietly([&] { Destroy(device_.context(), object_); });
  }

  [[nodiscard]] T get() const noexcept { return object_; }

  /// The context, for a call on the object.
  [[nodiscard]] const typename B::Context& context() const {
    if (!object_) fail(Cause::invalid_state, "this owner was moved from");
    return device_.context();
  }

 private:
  Device<B> device_;
  T object_;
};

}  // namespace vmm::detail
