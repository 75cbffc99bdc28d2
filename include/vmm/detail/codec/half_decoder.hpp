#pragma once

// A faster way to decode a column of 16-bit floats, which is what a streamed model waits for. The
// general decoder moves all 32 planes, and tests for the end of a word at each quotient. This one
// moves the planes as bytes, and takes four quotients at a time from one word.

#include <cstdint>

#include "vmm/detail/codec/layout.hpp"

namespace vmm::detail::coding {

inline constexpr std::uint32_t half_bits = 16;
inline constexpr std::uint32_t half_symbol_bit = half_bits - 1 - symbol_bits;
/// The bits of two 16-bit values that lie outside their symbols.
inline constexpr std::uint32_t half_plain_bits = 0x807f807f;

/// Whether a coded tile has 16-bit values, and stores all that lies outside their symbols.
VMM_PORTABLE bool has_halves(const TileHeader& header) {
  const std::uint32_t remainders = ((1U << header.remainder_bits) - 1) << half_symbol_bit;
  return header.value_bits == half_bits &&
         header.planes == (half_plain_bits | remainders | remainders << half_bits);
}

/// Eight bits of each value of a column. Word i has those of four values, from its lowest byte on:
/// the low halves of the column's words i and i + 8, and then their high halves.
struct ColumnBytes {
  std::uint32_t words[8];
};

/// A column's part of the `index`th stored plane of the low halves, and above it that of the high
/// halves.
VMM_PORTABLE std::uint32_t read_plane_pair(const CodedTile& tile, const TileHeader& header,
                                           std::uint32_t column, std::uint32_t index) {
  constexpr std::uint32_t plane_words = plane_bits / word_bits;
  const std::uint32_t* low = &tile.words[index * plane_words + column / 2];
  const std::uint32_t to_high = (half_bits - symbol_bits + header.remainder_bits) * plane_words;
  return pick_bytes(low[0], low[to_high], column % 2 == 0 ? 0x5410 : 0x7632);
}

/// Each value's sign, above its seven lowest bits.
VMM_PORTABLE ColumnBytes read_plain_bits(const CodedTile& tile, const TileHeader& header,
                                         std::uint32_t column) {
  ColumnBytes bytes;
  VMM_UNROLL
  for (std::uint32_t bit = 0; bit < half_symbol_bit; ++bit) {
    bytes.words[bit] = read_plane_pair(tile, header, column, bit);
  }
  bytes.words[half_symbol_bit] =
      read_plane_pair(tile, header, column, half_symbol_bit + header.remainder_bits);
  transpose_words(bytes.words);
  return bytes;
}

VMM_PORTABLE ColumnBytes read_remainders(const CodedTile& tile, const TileHeader& header,
                                         std::uint32_t column) {
  ColumnBytes bytes{};
  if (header.remainder_bits == 0) return bytes;
  VMM_UNROLL
  for (std::uint32_t bit = 0; bit < symbol_bits - 1; ++bit) {
    if (bit >= header.remainder_bits) break;
    bytes.words[bit] = read_plane_pair(tile, header, column, half_symbol_bit + bit);
  }
  transpose_words(bytes.words);
  return bytes;
}

/// For a tile that `has_halves`. The column's quotients start at bit `position`. Returns false,
/// with `values` unspecified, in the rare case that four of them are longer than a word.
VMM_PORTABLE bool try_to_decode_halves(Column& values, const CodedTile& tile,
                                       const TileHeader& header, const SymbolTable& symbols,
                                       std::uint32_t column, std::uint32_t position) {
  constexpr std::uint32_t group = 4;
  const ColumnBytes remainders = read_remainders(tile, header, column);
  VMM_UNROLL
  for (std::uint32_t first = 0; first < 2 * column_words; first += group) {
    const std::uint32_t* words = &tile.words[position / word_bits];
    std::uint32_t unread = reverse_bits(bits_from(words[0], words[1], position));
    if (count_ones(unread) < group) return false;
    VMM_UNROLL
    for (std::uint32_t value = first; value < first + group; ++value) {
      const std::uint32_t quotient = count_leading_zeros(unread);
      unread = unread << quotient << 1;
      position += quotient + 1;
      const std::uint32_t remainder = remainders.words[value % 8] >> value / 8 * 8;
      const std::uint32_t symbol =
          symbols[(quotient << header.remainder_bits | remainder) & symbol_mask];
      std::uint32_t& word = values.words[value % column_words];
      word = value < column_words ? symbol : word + (symbol << half_bits);
    }
  }
  const ColumnBytes plain = read_plain_bits(tile, header, column);
  VMM_UNROLL
  for (std::uint32_t i = 0; i < column_words; ++i) {
    const std::uint32_t doubled = pick_bytes(plain.words[i % 8], 0, i < 8 ? 0x2200 : 0x3311);
    values.words[i] = (doubled & half_plain_bits) | values.words[i] << half_symbol_bit;
  }
  return true;
}

}  // namespace vmm::detail::coding
