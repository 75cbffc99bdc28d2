#pragma once

#include <cstddef>

#include "vmm/detail/region/region_impl.hpp"

namespace vmm::detail {

/// A second, writable mapping of a read-only segment. Through it the segment is loaded without ever
/// being writable at the addresses that users have. No work may be using it when it is destroyed.
class WritableAlias {
 public:
  WritableAlias(const AnyDevice& device, const RegionImpl& source)
      : device_(device),
        source_(source),
        region_(device, source.size(), source.chunk_size(), {}, {}, AccessList{device}) {}
  WritableAlias(const WritableAlias&) = delete;
  WritableAlias& operator=(const WritableAlias&) = delete;

  /// Unmaps first, or the region's destructor would wait for the whole device.
  ~WritableAlias() {
    device_.quietly([&] { region_.unmap(region_.whole()); });
  }

  /// Maps the committed chunks of `range`, and returns the address of offset zero.
  std::byte* map(Range range) {
    for (const Range chunks : source_.committed(range)) {
      region_.alias(chunks.begin, source_, chunks.begin, chunks.size(), Wait::none);
    }
    return region_.data();
  }

 private:
  const AnyDevice& device_;
  const RegionImpl& source_;
  RegionImpl region_;
};

}  // namespace vmm::detail
