#pragma once

// How values are split for coding. Words are read as values of 32, 16 or 8 bits. The eight bits of
// a value that hold its exponent are its *symbol*. A symbol is replaced by its *rank*, which is 0
// for the frame's likeliest one, and the rank is Rice coded: its low bits, the *remainder*, are
// kept, and the rest, the *quotient*, is written in unary.

#include <cstdint>

#include "vmm/detail/codec/tile.hpp"

namespace vmm::detail::coding {

inline constexpr std::uint32_t symbol_bits = 8;
inline constexpr std::uint32_t symbol_count = 1U << symbol_bits;
inline constexpr std::uint32_t symbol_mask = symbol_count - 1;

/// Ranks by symbol, or symbols by rank.
using SymbolTable = std::uint8_t[symbol_count];

/// The lowest bit of the first symbol in a word. The others follow, `value_bits` apart. A symbol is
/// what follows the sign, or all of a value that has only eight bits.
VMM_PORTABLE std::uint32_t first_symbol_bit(std::uint32_t value_bits) {
  return value_bits == symbol_bits ? 0 : value_bits - 1 - symbol_bits;
}

VMM_PORTABLE std::uint32_t values_per_column(std::uint32_t value_bits) {
  return column_words * word_bits >> count_trailing_zeros(value_bits);  // A GPU divides slowly.
}

/// The number of remainder bits that codes `count` ranks, which add up to `rank_sum`, shortest. One
/// more costs each rank a bit, and saves about half of its quotient.
VMM_PORTABLE std::uint32_t best_remainder_bits(std::uint32_t rank_sum, std::uint32_t count) {
  std::uint32_t bits = 0;
  while (rank_sum + count / 2 > count << (bits + 1)) ++bits;
  return bits;
}

/// Which bits of a word are stored as they are: the remainders, and those outside the symbols that
/// are among `used_bits`. The others are zero in every word.
VMM_PORTABLE std::uint32_t planes_to_store(std::uint32_t used_bits, std::uint32_t value_bits,
                                           std::uint32_t remainder_bits) {
  std::uint32_t planes = used_bits;
  for (std::uint32_t bit = first_symbol_bit(value_bits); bit < word_bits; bit += value_bits) {
    planes = (planes & ~(symbol_mask << bit)) | ((1U << remainder_bits) - 1) << bit;
  }
  return planes;
}

/// Replaces each symbol by its entry in `table`, and returns the sum of those.
VMM_PORTABLE std::uint32_t translate(Column& values, std::uint32_t value_bits,
                                     const SymbolTable& table) {
  std::uint32_t sum = 0;
  for (std::uint32_t bit = first_symbol_bit(value_bits); bit < word_bits; bit += value_bits) {
    VMM_UNROLL
    for (std::uint32_t& word : values.words) {
      const std::uint32_t symbol = word >> bit & symbol_mask;
      const std::uint32_t entry = table[symbol];
      word ^= (symbol ^ entry) << bit;
      sum += entry;
    }
  }
  return sum;
}

/// How many bits the quotients of a column of ranks take in unary.
VMM_PORTABLE std::uint32_t unary_length(const Column& ranked, std::uint32_t value_bits,
                                        std::uint32_t remainder_bits) {
  std::uint32_t length = values_per_column(value_bits);
  for (std::uint32_t bit = first_symbol_bit(value_bits); bit < word_bits; bit += value_bits) {
    VMM_UNROLL
    for (const std::uint32_t word : ranked.words) {
      length += (word >> bit & symbol_mask) >> remainder_bits;
    }
  }
  return length;
}

}  // namespace vmm::detail::coding
