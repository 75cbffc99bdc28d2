#pragma once

// A tile is 16 KiB of a frame. Each thread holds one column of it in registers.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/bits.hpp"
#include "vmm/detail/codec/cell.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::detail::coding {

inline constexpr std::uint32_t tile_rows = 4;
inline constexpr std::uint32_t tile_cells = tile_rows * columns;
inline constexpr std::uint32_t tile_bytes = tile_cells * cell_bytes;
inline constexpr std::uint32_t frame_tiles = frame_bytes / tile_bytes;

inline constexpr std::uint32_t cell_words = cell_bytes / sizeof(std::uint32_t);
inline constexpr std::uint32_t column_words = tile_rows * cell_words;

VMM_PORTABLE std::uint32_t whole_tiles(const Frame& frame) { return frame.size / tile_bytes; }
VMM_PORTABLE std::uint32_t tail_size(const Frame& frame) { return frame.size % tile_bytes; }

/// Where a tile's unpacked bytes start. The tail starts where a further tile would.
VMM_PORTABLE std::byte* tile_data(const Frame& frame, std::uint32_t tile) {
  return frame.data + std::size_t{tile} * tile_bytes;
}

/// One cell from each row of a tile.
struct Column {
  std::uint32_t words[column_words];
};

VMM_PORTABLE Column load_column(const std::byte* tile, std::uint32_t column) {
  Cell rows[tile_rows];
  if (is_cell_aligned(tile)) {  // Tested once, so that a GPU has all the loads in flight together.
    VMM_UNROLL
    for (std::uint32_t row = 0; row < tile_rows; ++row) {
      rows[row] = load_aligned(tile, row * columns + column);
    }
  } else {
    VMM_UNROLL
    for (std::uint32_t row = 0; row < tile_rows; ++row) {
      rows[row] = load_cell(tile, tile_bytes, row * columns + column);
    }
  }
  Column values;
  VMM_UNROLL
  for (std::uint32_t i = 0; i < column_words; ++i) {
    values.words[i] = rows[i / cell_words].words[i % cell_words];
  }
  return values;
}

VMM_PORTABLE void store_column(std::byte* tile, std::uint32_t column, const Column& values) {
  VMM_UNROLL
  for (std::uint32_t row = 0; row < tile_rows; ++row) {
    const std::uint32_t* words = &values.words[std::size_t{row} * cell_words];
    store_cell(tile, tile_bytes, row * columns + column,
               {{words[0], words[1], words[2], words[3]}});
  }
}

/// The bits that are set in any word.
VMM_PORTABLE std::uint32_t used_bits(const Column& values) {
  std::uint32_t bits = 0;
  VMM_UNROLL
  for (const std::uint32_t word : values.words) bits |= word;
  return bits;
}

/// Transposes the 16 by 16 bits in the low halves of the words, and those in the high halves. Word
/// i then holds bit i of every word in its low half, and bit 16 + i in its high half. A second call
/// undoes the first.
VMM_PORTABLE void transpose(Column& values) { transpose_words(values.words); }

}  // namespace vmm::detail::coding
