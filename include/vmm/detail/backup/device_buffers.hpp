#pragma once

#include <cstddef>
#include <memory>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/raw_allocation.hpp"
#include "vmm/reservation.hpp"

namespace vmm::detail {

/// Two buffers in device memory that encoded blocks pass through, for the length of one transfer.
///
/// With them the copy engine crosses the link, and a codec's kernels run briefly between its
/// copies. Without them the kernels cross the link themselves. That holds up the device's
/// other work. No work may be using them when they are destroyed.
class DeviceBuffers {
 public:
  /// Null if they would take over half of the memory that is free beyond `keep_free`.
  [[nodiscard]] static std::unique_ptr<DeviceBuffers> if_room(const AnyDevice& device,
                                                              std::size_t size_of_each,
                                                              std::size_t keep_free) try {
    const std::size_t total = 2 * round_up(size_of_each, device.granularity());
    if (total > excess(device.memory_info().free, keep_free) / 2) return nullptr;
    return std::make_unique<DeviceBuffers>(device, total);
  } catch (const OutOfMemory&) {
    return nullptr;
  }

  DeviceBuffers(const AnyDevice& device, std::size_t total)
      : device_(device),
        mapping_(Reservation<AnyBackend>{device, total}.map(0, RawAllocation{device, total})) {}
  DeviceBuffers(const DeviceBuffers&) = delete;
  DeviceBuffers& operator=(const DeviceBuffers&) = delete;

  /// Unmaps first, or the mapping's destructor would wait for the whole device.
  ~DeviceBuffers() {
    device_.quietly([&] { mapping_.unmap(Wait::none); });
  }

  [[nodiscard]] std::byte* data(std::size_t index) const noexcept {
    return static_cast<std::byte*>(mapping_.data()) + index * (mapping_.size() / 2);
  }

 private:
  const AnyDevice& device_;
  Mapping<AnyBackend> mapping_;
};

}  // namespace vmm::detail
