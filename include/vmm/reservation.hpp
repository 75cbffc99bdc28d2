#pragma once

#include <cstddef>
#include <memory>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/driver/address_range.hpp"
#include "vmm/device.hpp"
#include "vmm/mapping.hpp"
#include "vmm/raw_allocation.hpp"

namespace vmm {

namespace detail {
class RegionImpl;
}

/// Owns a range of device addresses, which costs no memory. The range is freed when this and all
/// its mappings are gone. Thread-safe.
template <Backend B>
class Reservation {
 public:
  /// Holds nothing.
  Reservation() = default;

  /// Rounds `size` up to the device's granularity. Zero gives an empty reservation.
  Reservation(const Device<B>& device, std::size_t size) {
    size = detail::checked_round_up(size, device.granularity(), "reserve");
    if (size != 0) range_ = std::make_shared<detail::AddressRange<B>>(device, size);
  }

  Reservation(Reservation&&) noexcept = default;
  Reservation& operator=(Reservation&&) noexcept = default;
  ~Reservation() = default;

  [[nodiscard]] void* data() const noexcept { return range_ ? range_->data() : nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return range_ ? range_->size() : 0; }

  /// Maps the whole of `memory` at `offset`, with `access` for the reservation's device. The place
  /// must be aligned and vacant. One allocation can be mapped at several places.
  [[nodiscard]] Mapping<B> map(std::size_t offset, const RawAllocation<B>& memory,
                               Access access = Access::read_write) {
    if (!range_ || memory.size() == 0) {
      detail::fail(Cause::invalid_argument, "map: the reservation or the allocation is empty");
    }
    if (memory.state_->device.backend_name() != range_->device().backend_name()) {
      detail::fail(Cause::invalid_argument, "map: the allocation is of another backend");
    }
    range_->map(offset, memory.size(), memory.native(), memory.state_);
    Mapping<B> mapping{range_, offset, memory.size()};
    try {
      if (access != Access::none) mapping.set_access(range_->device(), access);
    } catch (...) {
      range_->device().quietly([&] { mapping.unmap(Wait::none); });
      throw;
    }
    return mapping;
  }

 private:
  friend class detail::RegionImpl;

  std::shared_ptr<detail::AddressRange<B>> range_;
};

}  // namespace vmm
