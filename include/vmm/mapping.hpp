#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "vmm/detail/driver/address_range.hpp"
#include "vmm/device.hpp"

namespace vmm {

template <Backend B>
class Reservation;

/// Owns the link between addresses and physical memory, and keeps both alive.
template <Backend B>
class Mapping {
 public:
  /// Maps nothing.
  Mapping() = default;
  Mapping(Mapping&& other) noexcept = default;
  Mapping& operator=(Mapping&& other) noexcept {
    Mapping old{std::move(other)};
    std::swap(range_, old.range_);
    std::swap(offset_, old.offset_);
    std::swap(size_, old.size_);
    return *this;
  }

  /// Waits for the device, then unmaps. During an announced capture that is done when it ends. If
  /// the wait is refused, as during any other capture, the memory stays mapped until something else
  /// is mapped there, or the reservation goes; at the latest, until the next wait after that.
  ~Mapping() {
    if (range_) range_->device().quietly([&] { range_->abandon(offset_); });
  }

  [[nodiscard]] void* data() const noexcept { return range_ ? range_->data() + offset_ : nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return range_ ? size_ : 0; }
  explicit operator bool() const noexcept { return range_ != nullptr; }

  /// Sets the rights of one device: the owner or a peer. No work may be using the memory.
  void set_access(const Device<B>& device, Access access) {
    if (!range_) detail::fail(Cause::invalid_state, "set_access: the mapping is empty");
    if (!device.can_access(range_->device())) {
      detail::fail(Cause::unavailable, "set_access: device " + std::to_string(device.ordinal()) +
                                           " cannot reach device " +
                                           std::to_string(range_->device().ordinal()));
    }
    range_->set_access(offset_, device, access);
  }

  /// Unmaps now. After a failure the memory is still mapped.
  void unmap(Wait wait = Wait::device) {
    if (range_) range_->unmap(offset_, wait);
    range_.reset();
  }

 private:
  friend class Reservation<B>;

  Mapping(std::shared_ptr<detail::AddressRange<B>> range, std::size_t offset,
          std::size_t size) noexcept
      : range_(std::move(range)), offset_(offset), size_(size) {}

  std::shared_ptr<detail::AddressRange<B>> range_;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};

}  // namespace vmm
