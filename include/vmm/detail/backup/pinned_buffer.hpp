#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/os/host_pages.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/detail/quota/host_memory_budget.hpp"
#include "vmm/host_registration.hpp"

namespace vmm::detail {

/// Host memory for the device to copy to and from.
///
/// A driver's own pinned allocator zeroes small pages on one thread, at a twentieth of link speed.
/// So this is made in steps that can overlap: any threads `touch` it, and then one `pin`s it.
class PinnedBuffer {
 public:
  /// `size` is a multiple of the host's page size, and `claim` covers it.
  PinnedBuffer(HostPages pages, std::size_t size, Charge charge,
               std::shared_ptr<HostMemoryClaim> claim) noexcept
      : charge_(std::move(charge)),
        claim_(std::move(claim)),
        pages_(std::move(pages)),
        size_(size) {}

  [[nodiscard]] std::byte* data() const noexcept { return pages_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Whether `pin` has returned.
  [[nodiscard]] bool is_ready() const noexcept { return claim_ == nullptr; }
  [[nodiscard]] bool is_visible_to_kernels() const noexcept { return registration_.has_value(); }
  /// The address that kernels use.
  [[nodiscard]] std::byte* device_data() const {
    if (!registration_) {
      fail(Cause::unavailable, "kernels need registered host memory, which this driver lacks");
    }
    return static_cast<std::byte*>(registration_->device_data());
  }

  /// Once for each byte. It writes, since `MADV_POPULATE_WRITE` holds a lock that registering
  /// needs.
  void touch(Range range) const noexcept {
    const std::size_t page = system_page_size();
    volatile std::byte* bytes = data();
    for (std::size_t at = range.begin; at < range.end; at += page) bytes[at] = std::byte{0};
    claim_->refund(range.size());
  }

  /// Where the driver cannot register memory, as in confidential computing, the buffer stays
  /// pageable. Copies then work, but more slowly.
  void pin(const AnyDevice& device) {
    try {
      registration_.emplace(device, data(), size_);
    } catch (const Error& error) {
      if (error.cause() != Cause::unavailable) throw;
    }
    claim_.reset();
  }

  /// For when the device may have no memory left for its page tables. If `pin` fails, the buffer
  /// stays pageable until this is called again.
  void pin_or_postpone(const AnyDevice& device) {
    is_pinning_postponed_ = false;
    try {
      pin(device);
    } catch (const Error&) {
      is_pinning_postponed_ = true;
      claim_.reset();
    }
  }
  [[nodiscard]] bool is_pinning_postponed() const noexcept { return is_pinning_postponed_; }

 private:
  Charge charge_;
  std::shared_ptr<HostMemoryClaim> claim_;
  HostPages pages_;
  std::size_t size_;
  std::optional<HostRegistration<AnyBackend>> registration_;
  bool is_pinning_postponed_ = false;
};

}  // namespace vmm::detail
