#pragma once

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/portable.hpp"

namespace vmm::test {

/// Word `index` of the pattern for `seed`, which lies in memory little-endian. This is SplitMix64.
VMM_PORTABLE std::uint64_t pattern_word(std::uint64_t seed, std::size_t index) {
  std::uint64_t x = (seed << 32U) + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
  return x ^ (x >> 31U);
}

}  // namespace vmm::test
