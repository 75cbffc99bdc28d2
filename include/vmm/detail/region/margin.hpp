#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/raw_allocation.hpp"

namespace vmm::detail {

/// Whether more room on the device, or under a quota, would have helped.
inline bool is_device_shortage(const OutOfMemory& error) noexcept {
  return error.resource() == Resource::device || error.resource() == Resource::quota;
}

/// What memory that may overflow leaves free, if the margin is less. The driver needs device memory
/// for the page tables of offloaded chunks, and for streams and launches.
inline std::size_t overflow_headroom(const AnyDevice& device) noexcept {
  return 16 * device.granularity();
}

/// Device memory that must stay free. Thread-safe.
class Margin {
 public:
  explicit Margin(std::size_t bytes) : bytes_(bytes) {}

  void set(std::size_t bytes) noexcept { bytes_ = bytes; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] bool is_zero() const noexcept { return bytes_ == 0; }

  /// Throws unless `bytes` fit. Keep the result until they are created: so long the device still
  /// reports them as free, and the charge keeps other threads from counting on them.
  [[nodiscard]] Charge claim(const AnyDevice& device, std::size_t bytes, std::size_t headroom = 0) {
    const std::lock_guard lock{mutex_};
    const std::size_t margin = std::max(bytes_.load(), headroom);
    const std::size_t claimed = claimed_->used();  // First, so that no byte is missed in between.
    const std::size_t room = excess(excess(device.memory_info().free, margin), claimed);
    if (bytes > room) {
      throw OutOfMemory(Resource::device, "commit, leaving a margin of " + format_size(margin),
                        bytes, room);
    }
    return {claimed_, bytes};
  }

 private:
  std::atomic<std::size_t> bytes_;
  std::mutex mutex_;
  const std::shared_ptr<Account> claimed_ = std::make_shared<Account>(unlimited, nullptr, "");
};

/// Throws if `bytes` cannot be had, so that a large request fails at once and not after it has
/// taken all there is. The device's figure for free memory is too low on unified memory, where it
/// counts the page cache as used. So if it says no, the driver is asked for the memory.
inline void check_device_has(const AnyDevice& device, std::size_t bytes) {
  const MemoryInfo info = device.memory_info();
  if (bytes <= info.free) return;
  if (bytes > info.total) throw OutOfMemory(Resource::device, "commit", bytes, info.free);
  const RawAllocation<AnyBackend> probe{device, bytes};
}

}  // namespace vmm::detail
