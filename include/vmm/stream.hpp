#pragma once

#include <cstddef>

#include "vmm/detail/driver/driver_owned.hpp"
#include "vmm/device.hpp"

namespace vmm {

/// Owns a stream that does not wait for the default stream. Work on it goes on after it is
/// destroyed. It converts to the vendor's handle, which is what the library's functions take.
template <Backend B>
class Stream {
 public:
  explicit Stream(const Device<B>& device) : stream_(device, B::create_stream(device.context())) {}

  [[nodiscard]] typename B::Stream native() const noexcept { return stream_.get(); }
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator typename B::Stream() const noexcept { return native(); }

  /// Queues a copy in any direction. The host side must lie in one registration, or in none.
  void copy(void* to, const void* from, std::size_t size) const {
    if (size != 0) B::copy(stream_.context(), to, from, size, native());
  }
  void fill(void* to, std::byte value, std::size_t size) const {
    if (size != 0) B::fill(stream_.context(), to, value, size, native());
  }
  void synchronize() const { B::synchronize_stream(stream_.context(), native()); }

 private:
  detail::DriverOwned<B, typename B::Stream, &B::destroy_stream> stream_;
};

}  // namespace vmm
