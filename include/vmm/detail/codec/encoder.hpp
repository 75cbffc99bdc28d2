#pragma once

// Measures and packs a frame, on the CPU or on a GPU: see threads.hpp.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/frame_code.hpp"
#include "vmm/detail/codec/layout.hpp"
#include "vmm/detail/codec/threads.hpp"

namespace vmm::detail::coding {

/// A tile that has been read and sized. It holds the values, so that they are coded as they were
/// sized even if the device's memory changes.
template <class Threads>
struct TilePlan {
  TileHeader header;
  PerThread<Threads, Column> ranked;
  PerThread<Threads, std::uint32_t> unary_offsets;  ///< Of each column, from `unary_start`.
};

template <class Threads>
VMM_PORTABLE void plan_tile(TilePlan<Threads>& plan, const std::byte* tile,
                            std::uint32_t value_bits, const SymbolTable& ranks) {
  PerThread<Threads, std::uint32_t> bits;
  Threads::step([&](std::uint32_t column) {
    plan.ranked[column] = load_column(tile, column);
    bits[column] = used_bits(plan.ranked[column]);
  });
  const std::uint32_t used = Threads::bitwise_or(bits);
  plan.header = {};
  if (used == 0) return;

  PerThread<Threads, std::uint32_t> rank_sums;
  Threads::step([&](std::uint32_t column) {
    rank_sums[column] = translate(plan.ranked[column], value_bits, ranks);
  });
  const std::uint32_t remainder_bits =
      best_remainder_bits(Threads::prefix_sum(rank_sums), columns * values_per_column(value_bits));
  Threads::step([&](std::uint32_t column) {
    plan.unary_offsets[column] = unary_length(plan.ranked[column], value_bits, remainder_bits);
  });
  plan.header = header_for(planes_to_store(used, value_bits, remainder_bits), value_bits,
                           remainder_bits, Threads::prefix_sum(plan.unary_offsets));
}

/// `bits` must not reach past the word in which they start.
VMM_PORTABLE void set_bits(CodedTile& tile, std::uint32_t position, std::uint32_t bits) {
  shared_or(tile.words[position / word_bits], bits << position % word_bits);
}

/// A quotient q is written as q zeros and a one.
VMM_PORTABLE void write_quotients(CodedTile& tile, const TileHeader& header, std::uint32_t position,
                                  const Column& ranked) {
  const std::uint32_t value_bits = header.value_bits;
  for (std::uint32_t bit = first_symbol_bit(value_bits); bit < word_bits; bit += value_bits) {
    VMM_UNROLL
    for (const std::uint32_t word : ranked.words) {
      position += (word >> bit & symbol_mask) >> header.remainder_bits;
      set_bits(tile, position++, 1);
    }
  }
}

VMM_PORTABLE void write_planes(CodedTile& tile, const TileHeader& header, std::uint32_t column,
                               Column ranked) {
  transpose(ranked);
  std::uint32_t position = column * column_words;
  VMM_UNROLL
  for (std::uint32_t plane = 0; plane < word_bits; ++plane) {
    if ((header.planes >> plane & 1) == 0) continue;
    const std::uint32_t pair = ranked.words[plane % column_words];
    set_bits(tile, position, plane < column_words ? pair & 0xffff : pair >> column_words);
    position += plane_bits;
  }
}

template <class Threads>
VMM_PORTABLE void encode_tile(CodedTile& tile, const TilePlan<Threads>& plan) {
  Threads::step([&](std::uint32_t column) {
    for (std::uint32_t row = 0; row < tile_rows; ++row) {
      store_aligned(&tile, row * columns + column, {});
    }
  });
  Threads::step([&](std::uint32_t column) {
    write_planes(tile, plan.header, column, plan.ranked[column]);
    write_quotients(tile, plan.header, unary_start(plan.header) + plan.unary_offsets[column],
                    plan.ranked[column]);
  });
}

/// The frame's first eight bytes: the only pattern that it could repeat.
VMM_PORTABLE std::uint64_t leading_pattern(const Frame& frame) {
  const Cell first = load_cell(frame.data, frame.size, 0);
  return first.words[0] | std::uint64_t{first.words[1]} << 32;
}

/// Gives up at the first tile that breaks the pattern, so most frames cost one tile.
template <class Threads>
VMM_PORTABLE bool repeats(const Frame& frame, std::uint64_t pattern) {
  const Cell expected = cell_of(pattern, pattern);
  const std::uint32_t count = cells_in(frame.size);
  for (std::uint32_t first = 0; first < count; first += tile_cells) {
    PerThread<Threads, std::uint32_t> differences;
    Threads::step([&](std::uint32_t column) {
      differences[column] = 0;
      VMM_UNROLL
      for (std::uint32_t row = 0; row < tile_rows; ++row) {
        const std::uint32_t index = first + row * columns + column;
        if (index >= count) continue;
        const Cell cell = load_cell(frame.data, frame.size, index, expected);
        differences[column] |= difference(cell, expected);
      }
    });
    if (Threads::bitwise_or(differences) != 0) return false;
  }
  return true;
}

/// Sets `packed_size`, which is at most `size` rounded up to 16, and `pattern`, which is 0 unless
/// the frame repeats it. On a GPU, each thread has its own copy of `frame`.
template <class Threads>
VMM_PORTABLE void measure(Frame& frame, Ranking& ranking) {
  frame.pattern = leading_pattern(frame);
  frame.packed_size = 0;
  if (repeats<Threads>(frame, frame.pattern)) return;
  frame.pattern = 0;
  frame.packed_size = padded(frame.size);
  if (whole_tiles(frame) == 0) return;

  const std::uint32_t value_bits = choose_code<Threads>(frame, ranking);
  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    TilePlan<Threads> plan;
    plan_tile(plan, tile_data(frame, tile), value_bits, ranking.ranks);
    stored += plan.header.size;
  }
  if (tiled_size(frame, stored) < frame.packed_size) frame.packed_size = tiled_size(frame, stored);
}

/// What the threads share while they pack.
struct PackingMemory {
  Ranking ranking;
  Directory directory;
  CodedTile tile;
};

/// Chooses the code and plans each tile again, since there is nowhere to keep them from measuring.
template <class Threads>
VMM_PORTABLE bool pack_tiled(const Frame& frame, PackingMemory& shared) {
  const std::uint32_t value_bits = choose_code<Threads>(frame, shared.ranking);
  Threads::step([&](std::uint32_t thread) {
    shared.directory.symbols[shared.ranking.ranks[thread]] = static_cast<std::uint8_t>(thread);
    if (thread < frame_tiles) shared.directory.tiles[thread] = {};
  });

  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    TilePlan<Threads> plan;
    plan_tile(plan, tile_data(frame, tile), value_bits, shared.ranking.ranks);
    std::byte* const packed = frame.packed + directory_bytes + stored;
    stored += plan.header.size;
    if (tiled_size(frame, stored) > frame.packed_size) return false;

    Threads::step([&](std::uint32_t thread) {
      if (thread == tile) shared.directory.tiles[tile] = plan.header;
    });
    if (is_coded(plan.header)) {
      encode_tile(shared.tile, plan);
      Threads::send(packed, &shared.tile, plan.header.size);
    } else {
      Threads::send(packed, tile_data(frame, tile), plan.header.size);
    }
  }
  Threads::send(frame.packed, &shared.directory, directory_bytes);
  Threads::send(frame.packed + directory_bytes + stored, tile_data(frame, whole_tiles(frame)),
                tail_size(frame));
  return tiled_size(frame, stored) == frame.packed_size;
}

/// Writes the `packed_size` bytes at `packed`, and never more. False if the data turns out to have
/// changed since it was measured.
template <class Threads>
VMM_PORTABLE bool pack(const Frame& frame, PackingMemory& shared) {
  if (frame.packed_size == 0) return true;
  if (!is_plain(frame)) return is_tiled(frame) && pack_tiled<Threads>(frame, shared);
  Threads::send(frame.packed, frame.data, frame.size);
  return true;
}

}  // namespace vmm::detail::coding
