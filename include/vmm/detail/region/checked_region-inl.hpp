#pragma once

#include <cstddef>
#include <memory>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/region/checked_region.hpp"
#include "vmm/detail/region/chunk_size.hpp"
#include "vmm/detail/region/region_impl-inl.hpp"

namespace vmm::detail {

VMM_INLINE CheckedRegion::CheckedRegion(const AnyDevice& device, std::size_t size,
                                        std::size_t chunk_size, const Quota& quota,
                                        MemoryProperties properties)
    : device_(device) {
  size = checked_round_up(size, device.granularity(), "reserve");
  checked_round_up(chunk_size, 1, "chunk_size");
  check_aligned(chunk_size, device.granularity(), "chunk_size");
  if (properties.location != Location::device) {
    fail(Cause::invalid_argument,
         "a region's memory is on the device: map a RawAllocation instead");
  }
  if (size == 0) return;
  if (chunk_size == 0) chunk_size = chunk_size_for(device, size);
  impl_ = std::make_shared<RegionImpl>(device, size, chunk_size, properties,
                                       Accounts{.resident = account_of(quota)}, AccessList{device});
}

VMM_INLINE void* CheckedRegion::data() const noexcept { return impl_ ? impl_->data() : nullptr; }

VMM_INLINE std::size_t CheckedRegion::size() const noexcept { return impl_ ? impl_->size() : 0; }

VMM_INLINE std::size_t CheckedRegion::chunk_size() const noexcept {
  return impl_ ? impl_->chunk_size() : 0;
}

VMM_INLINE std::size_t CheckedRegion::committed_bytes() const {
  return impl_ ? impl().committed_bytes() : 0;
}

VMM_INLINE bool CheckedRegion::is_committed(std::size_t offset, std::size_t bytes) const {
  check_within(offset, bytes, size(), "is_committed");
  return bytes == 0 || impl().is_committed({offset, offset + bytes});
}

VMM_INLINE void CheckedRegion::commit(std::size_t offset, std::size_t bytes) {
  check_within(offset, bytes, size(), "commit");
  if (bytes != 0) impl().commit({offset, offset + bytes});
}

VMM_INLINE void CheckedRegion::decommit(std::size_t offset, std::size_t bytes, Wait wait) {
  check_within(offset, bytes, size(), "decommit");
  if (bytes == 0) return;
  const Range range = impl().whole_chunks(offset, bytes, "decommit");
  if (wait == Wait::device && !impl().committed(range).empty()) impl().access().synchronize();
  impl().decommit(range);
}

VMM_INLINE void CheckedRegion::alias(std::size_t offset, const CheckedRegion& source,
                                     std::size_t source_offset, std::size_t bytes, Wait wait) {
  if (source.device_ != device_) {
    fail(Cause::invalid_argument, "alias: the source is on another device");
  }
  CaptureExclusions no_captures;  // Not under the region's lock, which a capture may need.
  if (wait == Wait::device && !captures_of(device_).is_this_thread_capturing()) {
    no_captures = exclude_captures_on({device_});
  }
  impl().alias(offset, source.impl(), source_offset, bytes, wait);
}

VMM_INLINE void CheckedRegion::set_access(const AnyDevice& device, Access access) {
  if (committed_bytes() != 0) impl().access().synchronize();
  impl().set_access(device, access);
}

inline RegionImpl& CheckedRegion::impl() const {
  check_usable(device_);
  if (!impl_) fail(Cause::invalid_state, "the region is empty");
  return *impl_;
}

}  // namespace vmm::detail
