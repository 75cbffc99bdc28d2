#pragma once

// How one tile of 8,192 16-bit values is coded. Each value is taken to be a bf16: its sign and
// mantissa are kept as a byte, and its exponent becomes a 3-bit offset into a window of seven. The
// eighth code is an escape, and such an exponent is kept as a further byte.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/cell.hpp"

namespace vmm::detail::coding {

inline constexpr std::uint32_t tile_rows = 4;
inline constexpr std::uint32_t tile_cells = tile_rows * columns;
inline constexpr std::uint32_t tile_bytes = tile_cells * cell_bytes;

inline constexpr std::uint32_t exponent_count = 256;
inline constexpr std::uint32_t code_bits = 3;
inline constexpr std::uint32_t window_width = (1U << code_bits) - 1;

/// Values are worked on four at a time, one in each byte of a word. A column has this many quads.
inline constexpr std::uint32_t quads = tile_rows * 2;

/// The 32 values in one column of a tile.
struct Column {
  Cell rows[tile_rows];
};

/// A coded tile as it is stored, except that the unused escapes are left off.
struct alignas(Cell) CodedTile {
  static constexpr std::uint32_t fixed_bytes = (quads + code_bits) * columns * 4;

  std::uint32_t mantissas[quads][columns];         ///< With the signs.
  std::uint32_t codes[code_bits][columns];         ///< Bit planes. Bit 8v + q is value v of quad q.
  std::uint8_t escapes[tile_bytes - fixed_bytes];  ///< By column, then quad, then value.
};

static_assert(offsetof(CodedTile, escapes) == CodedTile::fixed_bytes);

VMM_PORTABLE Column load_column(const std::byte* tile, std::uint32_t column) {
  Column values;
  if (is_cell_aligned(tile)) {  // Tested once, so that a GPU has all the loads in flight together.
    VMM_UNROLL
    for (std::uint32_t row = 0; row < tile_rows; ++row) {
      values.rows[row] = load_aligned(tile, row * columns + column);
    }
  } else {
    VMM_UNROLL
    for (std::uint32_t row = 0; row < tile_rows; ++row) {
      values.rows[row] = load_cell(tile, tile_bytes, row * columns + column);
    }
  }
  return values;
}

VMM_PORTABLE void store_column(std::byte* tile, std::uint32_t column, const Column& values) {
  VMM_UNROLL
  for (std::uint32_t row = 0; row < tile_rows; ++row) {
    store_cell(tile, tile_bytes, row * columns + column, values.rows[row]);
  }
}

VMM_PORTABLE bool is_zero(const Column& values) {
  std::uint32_t bits = 0;
  VMM_UNROLL
  for (const Cell& cell : values.rows) bits |= difference(cell, {});
  return bits == 0;
}

// Choosing the window.

/// The one exponent with which a column votes. Neighbours look at different rows, to cover the
/// tile, and all look at the upper half of a word, where an fp32 has its exponent too.
VMM_PORTABLE std::uint32_t sample_exponent(const Column& values, std::uint32_t column) {
  // nvcc turns a comparison into a variable index, which would push `values` out of registers.
  const std::uint32_t chosen = 1U << column % tile_rows;
  std::uint32_t word = 0;
  VMM_UNROLL
  for (std::uint32_t row = 0; row < tile_rows; ++row) {
    word += (chosen >> row & 1) * values.rows[row].words[0];
  }
  return (word >> 23) % exponent_count;
}

/// Ranks the window that starts at `base` by the votes in it. Ties go to the lower window, because
/// exponents have their long tail on that side.
VMM_PORTABLE std::uint32_t window_rank(const std::uint32_t* votes, std::uint32_t base) {
  std::uint32_t covered = 0;
  for (std::uint32_t i = 0; i < window_width; ++i) covered += votes[(base + i) % exponent_count];
  return covered * exponent_count + (exponent_count - 1 - base);
}

VMM_PORTABLE std::uint32_t base_of_rank(std::uint32_t rank) {
  return exponent_count - 1 - rank % exponent_count;
}

// Arithmetic on the four bytes of a word at once.

inline constexpr std::uint32_t low_bits = 0x01010101;
inline constexpr std::uint32_t high_bits = 0x80808080;
inline constexpr std::uint32_t even_bytes = 0x00ff00ff;

/// Adds `amount` to each byte, modulo 256.
VMM_PORTABLE std::uint32_t add_to_bytes(std::uint32_t bytes, std::uint32_t amount) {
  const std::uint32_t amounts = (amount & 0xff) * low_bits;
  return ((bytes & ~high_bits) + (amounts & ~high_bits)) ^ ((bytes ^ amounts) & high_bits);
}

/// 1 in each byte that is `window_width` or more, and 0 in the others.
VMM_PORTABLE std::uint32_t outside_window(std::uint32_t bytes) {
  const std::uint32_t carried = (bytes & ~high_bits) + (0x80 - window_width) * low_bits;
  return ((carried | bytes) >> 7) & low_bits;
}

VMM_PORTABLE std::uint32_t count_ones(std::uint32_t bits) {
#if VMM_DEVICE_PASS
  return static_cast<std::uint32_t>(__popc(bits));
#else
  return static_cast<std::uint32_t>(__builtin_popcount(bits));
#endif
}

/// Four values, split into their bytes.
struct Quad {
  std::uint32_t exponents;
  std::uint32_t mantissas;
};

/// Rotating a word left by one bit puts its two exponents in the odd bytes.
VMM_PORTABLE Quad get_quad(const Column& values, std::uint32_t quad) {
  const Cell& cell = values.rows[quad / 2];
  const std::uint32_t first = quad % 2 * 2;
  const std::uint32_t a = cell.words[first] << 1 | cell.words[first] >> 31;
  const std::uint32_t b = cell.words[first + 1] << 1 | cell.words[first + 1] >> 31;
  return {.exponents = (a >> 8 & even_bytes) | (b & ~even_bytes),
          .mantissas = (a & even_bytes) | (b << 8 & ~even_bytes)};
}

VMM_PORTABLE void set_quad(Column& values, std::uint32_t quad, const Quad& parts) {
  const std::uint32_t a = (parts.mantissas & even_bytes) | (parts.exponents << 8 & ~even_bytes);
  const std::uint32_t b = (parts.mantissas >> 8 & even_bytes) | (parts.exponents & ~even_bytes);
  Cell& cell = values.rows[quad / 2];
  const std::uint32_t first = quad % 2 * 2;
  cell.words[first] = a >> 1 | a << 31;
  cell.words[first + 1] = b >> 1 | b << 31;
}

// Coding a column. `first_escape` is the number of escapes in the columns before it.

/// How many escapes the column needs with the window that starts at `base`.
VMM_PORTABLE std::uint32_t count_escapes(const Column& values, std::uint32_t base) {
  std::uint32_t escaped = 0;
  VMM_UNROLL
  for (std::uint32_t quad = 0; quad < quads; ++quad) {
    const std::uint32_t exponents = get_quad(values, quad).exponents;
    escaped |= outside_window(add_to_bytes(exponents, exponent_count - base)) << quad;
  }
  return count_ones(escaped);
}

/// How many escapes a coded column refers to.
VMM_PORTABLE std::uint32_t count_escapes(const CodedTile& tile, std::uint32_t column) {
  return count_ones(tile.codes[0][column] & tile.codes[1][column] & tile.codes[2][column]);
}

VMM_PORTABLE void encode_column(CodedTile& tile, std::uint32_t column, std::uint32_t base,
                                std::uint32_t first_escape, const Column& values) {
  std::uint32_t planes[code_bits] = {};
  std::uint32_t escape = first_escape;
  VMM_UNROLL
  for (std::uint32_t quad = 0; quad < quads; ++quad) {
    const Quad parts = get_quad(values, quad);
    const std::uint32_t offsets = add_to_bytes(parts.exponents, exponent_count - base);
    const std::uint32_t escaped = outside_window(offsets);
    tile.mantissas[quad][column] = parts.mantissas;
    VMM_UNROLL
    for (std::uint32_t bit = 0; bit < code_bits; ++bit) {
      planes[bit] |= ((offsets >> bit & low_bits) | escaped) << quad;
    }
    for (std::uint32_t shift = 0; shift < 32 && escaped >> shift != 0; shift += 8) {
      if ((escaped >> shift & 1) == 0) continue;
      tile.escapes[escape++] = static_cast<std::uint8_t>(parts.exponents >> shift);
    }
  }
  VMM_UNROLL
  for (std::uint32_t bit = 0; bit < code_bits; ++bit) tile.codes[bit][column] = planes[bit];
}

/// The caller has checked that the escapes of this column lie inside the tile.
VMM_PORTABLE Column decode_column(const CodedTile& tile, std::uint32_t column, std::uint32_t base,
                                  std::uint32_t first_escape) {
  Column values;
  std::uint32_t escape = first_escape;
  VMM_UNROLL
  for (std::uint32_t quad = 0; quad < quads; ++quad) {
    std::uint32_t offsets = 0;
    VMM_UNROLL
    for (std::uint32_t bit = 0; bit < code_bits; ++bit) {
      offsets |= (tile.codes[bit][column] >> quad & low_bits) << bit;
    }
    const std::uint32_t escaped = outside_window(offsets);
    std::uint32_t exponents = add_to_bytes(offsets, base) & ~(escaped * 0xff);
    for (std::uint32_t shift = 0; shift < 32 && escaped >> shift != 0; shift += 8) {
      if ((escaped >> shift & 1) == 0) continue;
      exponents |= std::uint32_t{tile.escapes[escape++]} << shift;
    }
    set_quad(values, quad, {.exponents = exponents, .mantissas = tile.mantissas[quad][column]});
  }
  return values;
}

}  // namespace vmm::detail::coding
