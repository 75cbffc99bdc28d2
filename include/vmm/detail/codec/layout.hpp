#pragma once

// Where things lie in a packed frame. Its two sizes tell which of three forms it has:
//
//   repeated  packed_size is 0             nothing
//   plain     packed_size is padded(size)  the bytes
//   tiled     anything between             a directory, each whole tile, the remaining bytes
//
// A coded tile is a string of bits: its planes, lowest first, and then its quotients in unary. A
// plane is one bit of every word of the tile. Both go column by column. All padding is zeros.

#include <cstdint>

#include "vmm/detail/codec/cell.hpp"
#include "vmm/detail/codec/frame.hpp"
#include "vmm/detail/codec/rice_code.hpp"
#include "vmm/detail/codec/tile.hpp"

namespace vmm::detail::coding {

/// Coded tiles are padded to the host's cache line, so that a GPU seldom writes part of one.
inline constexpr std::uint32_t line_bytes = 64;
inline constexpr std::uint32_t line_bits = line_bytes * 8;
inline constexpr std::uint32_t plane_bits = columns * column_words;

/// Only a coded tile uses more than `size`.
struct TileHeader {
  std::uint32_t planes;  ///< A bit is set for each plane that is stored.
  std::uint16_t size;    ///< As stored: 0 for a tile of zeros, and `tile_bytes` for a plain one.
  std::uint8_t value_bits;
  std::uint8_t remainder_bits;
};

VMM_PORTABLE bool is_coded(const TileHeader& header) {
  return header.size != 0 && header.size != tile_bytes;
}

/// The bit of a coded tile at which its quotients start.
VMM_PORTABLE std::uint32_t unary_start(const TileHeader& header) {
  return count_ones(header.planes) * plane_bits;
}

/// The header of a tile that is not all zeros. It is coded only if that makes it smaller.
VMM_PORTABLE TileHeader header_for(std::uint32_t planes, std::uint32_t value_bits,
                                   std::uint32_t remainder_bits, std::uint32_t unary_bits) {
  const std::uint32_t bits = count_ones(planes) * plane_bits + unary_bits;
  const std::uint32_t size = (bits + line_bits - 1) / line_bits * line_bytes;
  if (size >= tile_bytes) return {0, tile_bytes, 0, 0};
  return {planes, static_cast<std::uint16_t>(size), static_cast<std::uint8_t>(value_bits),
          static_cast<std::uint8_t>(remainder_bits)};
}

VMM_PORTABLE bool is_well_formed(const TileHeader& header) {
  if (!is_coded(header)) return true;
  return header.size < tile_bytes && header.size % line_bytes == 0 &&
         unary_start(header) < header.size * 8U && header.remainder_bits < symbol_bits &&
         (header.value_bits == 8 || header.value_bits == 16 || header.value_bits == 32);
}

struct alignas(Cell) Directory {
  TileHeader tiles[frame_tiles];  ///< Those past the frame's last whole tile are zeros.
  SymbolTable symbols;            ///< By rank.
};

inline constexpr std::uint32_t directory_bytes = sizeof(Directory);
static_assert(directory_bytes % line_bytes == 0);

/// The size of the tiled form, given the sum of the tiles' stored sizes.
VMM_PORTABLE std::uint32_t tiled_size(const Frame& frame, std::uint32_t stored) {
  return directory_bytes + stored + padded(tail_size(frame));
}

VMM_PORTABLE bool is_plain(const Frame& frame) { return frame.packed_size == padded(frame.size); }

/// Whether the sizes are those of a tiled frame, which makes it safe to read the directory.
VMM_PORTABLE bool is_tiled(const Frame& frame) {
  return frame.size >= tile_bytes && frame.size <= frame_bytes &&
         frame.packed_size >= directory_bytes && frame.packed_size < padded(frame.size);
}

/// Whether a tiled frame's directory is well formed, and accounts for exactly its packed bytes.
VMM_PORTABLE bool describes(const Directory& directory, const Frame& frame) {
  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    if (!is_well_formed(directory.tiles[tile])) return false;
    stored += directory.tiles[tile].size;
  }
  return tiled_size(frame, stored) == frame.packed_size;
}

/// Room for any coded tile. Bit i of the tile is bit i % 32 of word i / 32.
struct alignas(Cell) CodedTile {
  std::uint32_t words[tile_bytes / sizeof(std::uint32_t)];
};

}  // namespace vmm::detail::coding
