#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "vmm/backup/host_pages.hpp"
#include "vmm/detail/account.hpp"
#include "vmm/detail/range.hpp"
#include "vmm/host_registration.hpp"

namespace vmm::detail {

/// Host memory for the device to copy to and from.
///
/// A driver's own pinned allocator zeroes small pages on one thread, at a twentieth of link speed.
/// So a slab is made in steps that can overlap: any threads `touch` it, and then one `pin`s it.
template <Backend B>
class Slab {
 public:
  /// `size` is a multiple of the host's page size.
  Slab(HostPages pages, std::size_t size, Charge charge) noexcept
      : charge_(std::move(charge)), pages_(std::move(pages)), size_(size) {}

  [[nodiscard]] std::byte* data() const noexcept { return pages_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool is_pinned() const noexcept { return registration_.has_value(); }
  /// Where kernels find a pinned slab.
  [[nodiscard]] std::byte* device_data() const noexcept {
    return static_cast<std::byte*>(registration_->device_data());
  }

  /// By writing, since `MADV_POPULATE_WRITE` holds a lock that makes registration wait.
  void touch(Range range) const noexcept {
    const std::size_t page = system_page_size();
    volatile std::byte* bytes = data();
    for (std::size_t at = range.begin; at < range.end; at += page) bytes[at] = std::byte{0};
  }

  void pin(const Device<B>& device) { registration_.emplace(device, data(), size_); }

 private:
  Charge charge_;
  HostPages pages_;
  std::size_t size_;
  std::optional<HostRegistration<B>> registration_;
};

}  // namespace vmm::detail
