#pragma once

// The lossless codec on the CPU. The kernels in gpu_packing.cuh give the same bytes.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "vmm/detail/codec/cell.hpp"
#include "vmm/detail/codec/frame.hpp"
#include "vmm/detail/codec/layout.hpp"
#include "vmm/detail/codec/tile.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {
namespace coding {

inline bool repeats(const Frame& frame, std::uint64_t pattern) {
  for (std::uint32_t index = 0; index < cells_in(frame.size); ++index) {
    if (departure(frame, index, pattern) != 0) return false;
  }
  return true;
}

inline TileHeader plan_tile(const std::byte* tile) {
  std::uint32_t votes[exponent_count] = {};
  bool zeros = true;
  for (std::uint32_t column = 0; column < columns; ++column) {
    const Column values = load_column(tile, column);
    zeros = zeros && is_zero(values);
    ++votes[sample_exponent(values, column)];
  }
  if (zeros) return {};

  std::uint32_t best = 0;
  for (std::uint32_t base = 0; base < exponent_count; ++base) {
    if (const std::uint32_t rank = window_rank(votes, base); rank > best) best = rank;
  }
  const std::uint32_t base = base_of_rank(best);
  std::uint32_t escapes = 0;
  for (std::uint32_t column = 0; column < columns; ++column) {
    escapes += count_escapes(load_column(tile, column), base);
  }
  return header_for(base, escapes);
}

[[noreturn]] inline void fail_changed() {
  fail(Cause::invalid_state, "pack: the frame has changed since it was measured");
}

[[noreturn]] inline void fail_damaged(const Frame& frame, const char* reason) {
  fail(Cause::damaged, "unpack " + format_size(frame.packed_size) + " to " +
                           format_size(frame.size) + ": " + reason);
}

inline void copy_padded(std::byte* to, const std::byte* from, std::uint32_t size) {
  std::memcpy(to, from, size);
  std::memset(to + size, 0, padded(size) - size);
}

inline void encode_tile(std::byte* packed, const std::byte* tile, const TileHeader& header) {
  CodedTile coded{};
  std::uint32_t escapes = 0;
  for (std::uint32_t column = 0; column < columns; ++column) {
    const Column values = load_column(tile, column);
    const std::uint32_t more = count_escapes(values, header.base);
    if (escapes + more > header.escapes) fail_changed();
    encode_column(coded, column, header.base, escapes, values);
    escapes += more;
  }
  std::memcpy(packed, &coded, stored_size(header));
}

/// False if the codes and the header disagree on the number of escapes.
inline bool decode_tile(std::byte* tile, const std::byte* packed, const TileHeader& header) {
  CodedTile coded;
  std::memcpy(&coded, packed, stored_size(header));
  std::uint32_t escapes = 0;
  for (std::uint32_t column = 0; column < columns; ++column) {
    const std::uint32_t more = count_escapes(coded, column);
    if (escapes + more > header.escapes) return false;
    store_column(tile, column, decode_column(coded, column, header.base, escapes));
    escapes += more;
  }
  return escapes == header.escapes;
}

inline void pack_tiled(const Frame& frame) {
  if (!is_tiled(frame)) fail_changed();
  Directory directory{};
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    directory.tiles[tile] = plan_tile(tile_data(frame, tile));
  }
  if (!describes(directory, frame)) fail_changed();

  std::memcpy(frame.packed, &directory, directory_bytes);
  std::byte* packed = frame.packed + directory_bytes;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    const TileHeader header = directory.tiles[tile];
    switch (header.kind) {
      case TileKind::zeros: break;
      case TileKind::coded: encode_tile(packed, tile_data(frame, tile), header); break;
      case TileKind::plain: std::memcpy(packed, tile_data(frame, tile), tile_bytes); break;
    }
    packed += stored_size(header);
  }
  copy_padded(packed, tile_data(frame, whole_tiles(frame)), tail_size(frame));
}

inline void unpack_tiled(const Frame& frame) {
  if (!is_tiled(frame)) fail_damaged(frame, "no frame has these sizes");
  Directory directory;
  std::memcpy(&directory, frame.packed, directory_bytes);
  if (!describes(directory, frame)) fail_damaged(frame, "the directory is damaged");

  const std::byte* packed = frame.packed + directory_bytes;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    const TileHeader header = directory.tiles[tile];
    std::byte* const data = tile_data(frame, tile);
    switch (header.kind) {
      case TileKind::zeros: std::memset(data, 0, tile_bytes); break;
      case TileKind::plain: std::memcpy(data, packed, tile_bytes); break;
      case TileKind::coded:
        if (!decode_tile(data, packed, header)) fail_damaged(frame, "a tile is damaged");
        break;
    }
    packed += stored_size(header);
  }
  std::memcpy(tile_data(frame, whole_tiles(frame)), packed, tail_size(frame));
}

}  // namespace coding

/// Sets `packed_size`, which is at most `size` rounded up to 16, and `pattern`, which is 0 unless
/// the frame repeats it.
inline void measure_frame(Frame& frame) {
  using namespace coding;
  if (const std::uint64_t pattern = leading_pattern(frame); repeats(frame, pattern)) {
    frame.packed_size = 0;
    frame.pattern = pattern;
    return;
  }
  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    stored += stored_size(plan_tile(tile_data(frame, tile)));
  }
  frame.packed_size = smaller_form(frame, stored);
  frame.pattern = 0;
}

/// Writes the `packed_size` bytes at `packed`. The data must not have changed since it was
/// measured; if it has, this may throw, and never writes more.
inline void pack_frame(const Frame& frame) {
  if (frame.packed_size == 0) return;
  if (coding::is_plain(frame)) {
    coding::copy_padded(frame.packed, frame.data, frame.size);
  } else {
    coding::pack_tiled(frame);
  }
}

/// Writes the `size` bytes at `data`. Safe on any packed bytes: if they are malformed it throws
/// `Cause::damaged`, with `data` partly written. Damage that leaves them well formed takes a digest
/// to find.
inline void unpack_frame(const Frame& frame) {
  using namespace coding;
  if (frame.packed_size == 0) {
    for (std::uint32_t index = 0; index < cells_in(frame.size); ++index) {
      store_cell(frame.data, frame.size, index, cell_of(frame.pattern, frame.pattern));
    }
  } else if (is_plain(frame)) {
    std::memcpy(frame.data, frame.packed, frame.size);
  } else {
    unpack_tiled(frame);
  }
}

}  // namespace vmm::detail
