#pragma once

#include <cstddef>

#include "vmm/detail/region/checked_region.hpp"
#include "vmm/device.hpp"
#include "vmm/quota.hpp"
#include "vmm/reservation.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/region/checked_region-inl.hpp"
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
      : impl_(erase_backend(device), size, options.chunk_size, options.quota, options.properties) {}

  [[nodiscard]] void* data() const noexcept { return impl_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return impl_.size(); }
  [[nodiscard]] std::size_t chunk_size() const noexcept { return impl_.chunk_size(); }
  [[nodiscard]] std::size_t committed_bytes() const { return impl_.committed_bytes(); }
  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const {
    return impl_.is_committed(offset, bytes);
  }

  /// Commits every chunk that the bytes touch. Those committed already keep their contents.
  void commit(std::size_t offset, std::size_t bytes) { impl_.commit(offset, bytes); }
  void commit() { commit(0, size()); }

  /// Gives back whole chunks; a range that cuts one is an error.
  void decommit(std::size_t offset, std::size_t bytes, Wait wait = Wait::device) {
    impl_.decommit(offset, bytes, wait);
  }
  void decommit() { decommit(0, size()); }

  /// Points whole chunks at the memory behind committed chunks of `source`, which may be this
  /// region. A chunk that points there already costs no driver call. Memory is charged once, and
  /// lives for as long as any chunk points at it.
  void alias(std::size_t offset, const Region& source, std::size_t source_offset, std::size_t bytes,
             Wait wait = Wait::device) {
    impl_.alias(offset, source.impl_, source_offset, bytes, wait);
  }

  /// Waits for the device, then sets one device's rights on present and future chunks. No work
  /// may be queued on the region meanwhile, not even work that only reads.
  void set_access(const Device<B>& device, Access access) {
    impl_.set_access(erase_backend(device), access);
  }

 private:
  detail::CheckedRegion impl_;
};

}  // namespace vmm
