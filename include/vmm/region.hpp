#pragma once

#include <cstddef>
#include <memory>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/region/chunk_size.hpp"
#include "vmm/detail/region/region_impl.hpp"
#include "vmm/device.hpp"
#include "vmm/quota.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/region/region_impl-inl.hpp"
#endif

namespace vmm {

struct RegionOptions {
  /// The unit in which memory comes and goes: a multiple of the granularity. Zero picks chunks of
  /// up to 256 MiB, which suit a region that is committed whole.
  std::size_t chunk_size = 0;
  Quota quota = {};
  MemoryProperties properties = {};
};

/// Owns a range of addresses, and puts memory behind any part of it or takes it away. Every call
/// does all its work or none, and is thread-safe.
template <Backend B>
class Region {
 public:
  /// Reserves at least `size` bytes and commits none.
  Region(const Device<B>& device, std::size_t size, const RegionOptions& options = {})
      : device_(erase_backend(device)) {
    size = detail::checked_round_up(size, device.granularity(), "reserve");
    detail::checked_round_up(options.chunk_size, 1, "chunk_size");
    detail::check_aligned(options.chunk_size, device.granularity(), "chunk_size");
    if (size == 0) return;
    impl_ = std::make_unique<detail::RegionImpl>(
        device_, size,
        options.chunk_size != 0 ? options.chunk_size : detail::chunk_size_for(device_, size),
        options.properties, detail::Accounts{.resident = detail::account_of(options.quota)},
        detail::AccessList{device_});
  }

  [[nodiscard]] void* data() const noexcept { return impl_ ? impl_->data() : nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return impl_ ? impl_->size() : 0; }
  [[nodiscard]] std::size_t chunk_size() const noexcept { return impl_ ? impl_->chunk_size() : 0; }
  [[nodiscard]] std::size_t committed_bytes() const { return impl_ ? impl().committed_bytes() : 0; }

  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const {
    detail::check_within(offset, bytes, size(), "is_committed");
    return bytes == 0 || impl().is_committed({offset, offset + bytes});
  }

  /// Commits every chunk that the bytes touch. Those committed already keep their contents.
  void commit(std::size_t offset, std::size_t bytes) {
    detail::check_within(offset, bytes, size(), "commit");
    if (bytes != 0) impl().commit({offset, offset + bytes});
  }
  void commit() { commit(0, size()); }

  /// Gives back whole chunks; a range that cuts one is an error.
  void decommit(std::size_t offset, std::size_t bytes, Wait wait = Wait::device) {
    detail::check_within(offset, bytes, size(), "decommit");
    if (bytes == 0) return;
    const detail::Range range = impl().whole_chunks(offset, bytes, "decommit");
    if (wait == Wait::device && !impl().committed(range).empty()) impl().access().synchronize();
    impl().decommit(range);
  }
  void decommit() { decommit(0, size()); }

  /// Points whole chunks at the memory behind committed chunks of `source`, which may be this
  /// region. A chunk that points there already costs no driver call. Memory is charged once, and
  /// lives for as long as any chunk points at it.
  void alias(std::size_t offset, const Region& source, std::size_t source_offset, std::size_t bytes,
             Wait wait = Wait::device) {
    if (source.device_ != device_) {
      detail::fail(Cause::invalid_argument, "alias: the source is on another device");
    }
    detail::CaptureExclusions
        no_captures;  // Not under the region's lock, which a capture may need.
    if (wait == Wait::device && !detail::captures_of(device_).is_this_thread_capturing()) {
      no_captures = detail::exclude_captures_on({device_});
    }
    impl().alias(offset, source.impl(), source_offset, bytes, wait);
  }

  /// Waits for the device, then sets one device's rights on present and future chunks. No work
  /// may be queued on the region meanwhile, not even work that only reads.
  void set_access(const Device<B>& device, Access access) {
    if (committed_bytes() != 0) impl().access().synchronize();
    impl().set_access(erase_backend(device), access);
  }

 private:
  [[nodiscard]] detail::RegionImpl& impl() const {
    detail::check_usable(device_);
    if (!impl_) detail::fail(Cause::invalid_state, "the region is empty");
    return *impl_;
  }

  detail::AnyDevice device_;
  std::unique_ptr<detail::RegionImpl> impl_;
};

}  // namespace vmm
