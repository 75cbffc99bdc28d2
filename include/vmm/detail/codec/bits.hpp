#pragma once

// Operations on the bits of a word. Most are one instruction on a GPU.

#include <cstdint>

#include "vmm/detail/codec/portable.hpp"

namespace vmm::detail::coding {

inline constexpr std::uint32_t word_bits = 32;

VMM_PORTABLE std::uint32_t count_ones(std::uint32_t bits) {
#if VMM_DEVICE_PASS
  return static_cast<std::uint32_t>(__popc(bits));
#else
  return static_cast<std::uint32_t>(__builtin_popcount(bits));
#endif
}

/// `bits` is not zero.
VMM_PORTABLE std::uint32_t count_trailing_zeros(std::uint32_t bits) {
#if VMM_DEVICE_PASS
  return static_cast<std::uint32_t>(__ffs(static_cast<int>(bits))) - 1;
#else
  return static_cast<std::uint32_t>(__builtin_ctz(bits));
#endif
}

/// `bits` is not zero.
VMM_PORTABLE std::uint32_t count_leading_zeros(std::uint32_t bits) {
#if defined(__CUDA_ARCH__)
  std::uint32_t zeros;  // `__clz` takes a second instruction, to allow for zero.
  asm("bfind.shiftamt.u32 %0, %1;" : "=r"(zeros) : "r"(bits));
  return zeros;
#else
  return static_cast<std::uint32_t>(__builtin_clz(bits));
#endif
}

VMM_PORTABLE std::uint32_t reverse_bits(std::uint32_t bits) {
#if VMM_DEVICE_PASS
  return __brev(bits);
#else
  bits = (bits & 0x55555555) << 1 | (bits >> 1 & 0x55555555);
  bits = (bits & 0x33333333) << 2 | (bits >> 2 & 0x33333333);
  return __builtin_bswap32((bits & 0x0f0f0f0f) << 4 | (bits >> 4 & 0x0f0f0f0f));
#endif
}

/// The 32 bits that start at bit `position % 32` of `low`, and go on in `high`.
VMM_PORTABLE std::uint32_t bits_from(std::uint32_t low, std::uint32_t high,
                                     std::uint32_t position) {
#if defined(__CUDA_ARCH__)
  return __funnelshift_r(low, high, position);
#else
  return static_cast<std::uint32_t>((std::uint64_t{high} << word_bits | low) >>
                                    position % word_bits);
#endif
}

/// Byte i of the result is the byte that hexadecimal digit i of `choice` names: 0 to 3 are those of
/// `low`, and 4 to 7 those of `high`.
VMM_PORTABLE std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t choice) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(low, high, choice);
#else
  const std::uint64_t both = std::uint64_t{high} << word_bits | low;
  std::uint32_t picked = 0;
  for (std::uint32_t i = 0; i < 4; ++i) {
    picked |= static_cast<std::uint32_t>(both >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  }
  return picked;
#endif
}

/// The position after the `count`th set bit, which must be there.
VMM_PORTABLE std::uint32_t position_after_ones(std::uint32_t bits, std::uint32_t count) {
  std::uint32_t without = 0;  // The most low bits that are known to hold too few.
  VMM_UNROLL
  for (std::uint32_t step = word_bits / 2; step != 0; step /= 2) {
    if (count_ones(bits << (word_bits - step - without)) < count) without += step;
  }
  return without + 1;
}

/// Transposes each square of `Size` by `Size` bits that the words make side by side.
template <std::uint32_t Size>
VMM_PORTABLE void transpose_words(std::uint32_t (&words)[Size]) {
  VMM_UNROLL
  for (std::uint32_t distance = 1; distance < Size; distance *= 2) {
    const std::uint32_t lower = ~0U / ((1U << distance) + 1);  // 0x55555555 to 0x00ff00ff.
    VMM_UNROLL
    for (std::uint32_t i = 0; i < Size; ++i) {
      if ((i & distance) != 0) continue;
      std::uint32_t& first = words[i];
      std::uint32_t& second = words[i | distance];
      const std::uint32_t differing = (first >> distance ^ second) & lower;
      first ^= differing << distance;
      second ^= differing;
    }
  }
}

}  // namespace vmm::detail::coding
