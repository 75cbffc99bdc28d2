#pragma once

// Where things lie in a packed frame. Its two sizes tell which of three forms it has:
//
//   repeated  packed_size is 0             nothing
//   plain     packed_size is padded(size)  the bytes
//   tiled     anything between             a directory, each whole tile, the remaining bytes
//
// All padding is zeros.

#include <cstdint>

#include "vmm/detail/codec/cell.hpp"
#include "vmm/detail/codec/frame.hpp"
#include "vmm/detail/codec/tile.hpp"

namespace vmm::detail::coding {

/// Coded tiles are padded to the host's cache line, so that a GPU never writes part of one.
inline constexpr std::uint32_t line_bytes = 64;
inline constexpr std::uint32_t frame_tiles = frame_bytes / tile_bytes;

enum class TileKind : std::uint8_t { zeros, coded, plain };

struct TileHeader {
  TileKind kind;
  std::uint8_t base;      ///< The lowest exponent in a coded tile's window.
  std::uint16_t escapes;  ///< How many exponents of a coded tile lie outside it.
};

/// Entries past the frame's last whole tile are zeros.
struct alignas(Cell) Directory {
  TileHeader tiles[frame_tiles];
};

inline constexpr std::uint32_t directory_bytes = sizeof(Directory);
static_assert(directory_bytes == line_bytes);

VMM_PORTABLE std::uint32_t coded_size(std::uint32_t escapes) {
  return (CodedTile::fixed_bytes + escapes + line_bytes - 1) / line_bytes * line_bytes;
}

VMM_PORTABLE std::uint32_t stored_size(const TileHeader& header) {
  if (header.kind == TileKind::coded) return coded_size(header.escapes);
  return header.kind == TileKind::plain ? tile_bytes : 0;
}

/// The header of a tile that is not all zeros. It is coded only if that makes it smaller.
VMM_PORTABLE TileHeader header_for(std::uint32_t base, std::uint32_t escapes) {
  if (coded_size(escapes) >= tile_bytes) return {TileKind::plain, 0, 0};
  return {TileKind::coded, static_cast<std::uint8_t>(base), static_cast<std::uint16_t>(escapes)};
}

VMM_PORTABLE std::uint32_t whole_tiles(const Frame& frame) { return frame.size / tile_bytes; }
VMM_PORTABLE std::uint32_t tail_size(const Frame& frame) { return frame.size % tile_bytes; }

/// Where a tile's unpacked bytes start. The tail starts where a further tile would.
VMM_PORTABLE std::byte* tile_data(const Frame& frame, std::uint32_t tile) {
  return frame.data + std::size_t{tile} * tile_bytes;
}

/// The size of the tiled form, given the sum of the tiles' stored sizes.
VMM_PORTABLE std::uint32_t tiled_size(const Frame& frame, std::uint32_t stored) {
  return directory_bytes + stored + padded(tail_size(frame));
}

/// The size of the tiled or the plain form, whichever is smaller.
VMM_PORTABLE std::uint32_t smaller_form(const Frame& frame, std::uint32_t stored) {
  const std::uint32_t tiled = tiled_size(frame, stored);
  return tiled < padded(frame.size) ? tiled : padded(frame.size);
}

VMM_PORTABLE bool is_plain(const Frame& frame) { return frame.packed_size == padded(frame.size); }

/// Whether the sizes are those of a tiled frame, which makes it safe to read the directory.
VMM_PORTABLE bool is_tiled(const Frame& frame) {
  return frame.size <= frame_bytes && frame.packed_size >= directory_bytes &&
         frame.packed_size < padded(frame.size);
}

/// Whether a tiled frame's directory accounts for exactly its packed bytes, with every coded tile
/// fitting a `CodedTile`.
VMM_PORTABLE bool describes(const Directory& directory, const Frame& frame) {
  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    const TileHeader header = directory.tiles[tile];
    if (header.kind > TileKind::plain || stored_size(header) > tile_bytes) return false;
    stored += stored_size(header);
  }
  return tiled_size(frame, stored) == frame.packed_size;
}

/// The frame's first eight bytes: the only pattern that it could repeat.
VMM_PORTABLE std::uint64_t leading_pattern(const Frame& frame) {
  const Cell first = load_cell(frame.data, frame.size, 0);
  return first.words[0] | std::uint64_t{first.words[1]} << 32;
}

/// Nonzero if cell `index` has a byte, inside the frame, that breaks the pattern.
VMM_PORTABLE std::uint32_t departure(const Frame& frame, std::uint32_t index,
                                     std::uint64_t pattern) {
  const Cell expected = cell_of(pattern, pattern);
  return difference(load_cell(frame.data, frame.size, index, expected), expected);
}

}  // namespace vmm::detail::coding
