#pragma once

#include <algorithm>
#include <cstddef>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/arithmetic.hpp"

namespace vmm::detail {

/// The chunk size for a range that is committed whole. Large chunks cost the driver 40 times less
/// than pages, and on ROCm they must be equal.
inline std::size_t chunk_size_for(const AnyDevice& device, std::size_t size) {
  const std::size_t page = device.granularity();
  const std::size_t largest = 128 * page;
  if (!traits_of(device).needs_equal_chunks) return std::min(round_up(size, page), largest);
  return round_up(divide_up(size, divide_up(size, largest)), page);
}

}  // namespace vmm::detail
