#pragma once

// Unpacks a frame, on the CPU or on a GPU: see threads.hpp. It is safe on any packed bytes.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/half_decoder.hpp"
#include "vmm/detail/codec/layout.hpp"
#include "vmm/detail/codec/threads.hpp"

namespace vmm::detail::coding {

/// What the threads share while they unpack.
struct UnpackingMemory {
  Directory directory;
  CodedTile tile;
  std::uint32_t column_starts[columns + 1];  ///< The bit at which each column's quotients start.
};

/// Finds the ones of a tile in turn. Each ends a quotient.
class OnesReader {
 public:
  VMM_PORTABLE OnesReader(const CodedTile& tile, std::uint32_t start)
      : tile_(tile),
        index_(start / word_bits),
        unread_(tile.words[index_] & ~0U << start % word_bits) {}

  /// The position after the next one, which must be there.
  VMM_PORTABLE std::uint32_t next() {
    while (unread_ == 0) unread_ = tile_.words[++index_];
    const std::uint32_t position = index_ * word_bits + count_trailing_zeros(unread_);
    unread_ &= unread_ - 1;
    return position + 1;
  }

 private:
  const CodedTile& tile_;
  std::uint32_t index_;
  std::uint32_t unread_;  // The ones of word `index_` that have not been returned.
};

/// The threads share out the words of a tile's quotients. This is the first that a thread has.
VMM_PORTABLE std::uint32_t first_word_of(std::uint32_t thread, const TileHeader& header) {
  const std::uint32_t first = unary_start(header) / word_bits;
  return first + (header.size * 8U / word_bits - first) * thread / columns;
}

/// A column starts where the one before it ends. False unless the quotients hold exactly one set
/// bit for each value, which is also what keeps a `OnesReader` inside the tile.
template <class Threads>
VMM_PORTABLE bool find_column_starts(const TileHeader& header, UnpackingMemory& shared) {
  const std::uint32_t per_column = values_per_column(header.value_bits);
  PerThread<Threads, std::uint32_t> ones_before;
  Threads::step([&](std::uint32_t thread) {
    const std::uint32_t end = first_word_of(thread + 1, header);
    ones_before[thread] = 0;
    VMM_NO_UNROLL
    for (std::uint32_t i = first_word_of(thread, header); i < end; ++i) {
      ones_before[thread] += count_ones(shared.tile.words[i]);
    }
  });
  if (Threads::prefix_sum(ones_before) != columns * per_column) return false;

  Threads::step([&](std::uint32_t thread) {
    if (thread == 0) shared.column_starts[0] = unary_start(header);
    std::uint32_t read = ones_before[thread];
    std::uint32_t column = (read >> count_trailing_zeros(per_column)) + 1;
    const std::uint32_t end = first_word_of(thread + 1, header);
    VMM_NO_UNROLL
    for (std::uint32_t i = first_word_of(thread, header); i < end; ++i) {
      const std::uint32_t word = shared.tile.words[i];
      VMM_NO_UNROLL
      for (; column * per_column <= read + count_ones(word); ++column) {
        shared.column_starts[column] =
            i * word_bits + position_after_ones(word, column * per_column - read);
      }
      read += count_ones(word);
    }
  });
  return true;
}

VMM_PORTABLE Column read_planes(const CodedTile& tile, const TileHeader& header,
                                std::uint32_t column) {
  Column values{};
  std::uint32_t position = column * column_words;
  VMM_UNROLL
  for (std::uint32_t plane = 0; plane < word_bits; ++plane) {
    if ((header.planes >> plane & 1) == 0) continue;
    const std::uint32_t bits = tile.words[position / word_bits] >> position % word_bits & 0xffff;
    values.words[plane % column_words] |= plane < column_words ? bits : bits << column_words;
    position += plane_bits;
  }
  transpose(values);
  return values;
}

/// Completes the ranks of a column that has only their remainders.
VMM_PORTABLE void read_quotients(Column& values, const CodedTile& tile, const TileHeader& header,
                                 std::uint32_t position) {
  OnesReader reader{tile, position};
  const std::uint32_t value_bits = header.value_bits;
  for (std::uint32_t bit = first_symbol_bit(value_bits); bit < word_bits; bit += value_bits) {
    VMM_UNROLL
    for (std::uint32_t& word : values.words) {
      const std::uint32_t end = reader.next();
      word |= (end - position - 1) << header.remainder_bits << bit;
      position = end;
    }
  }
}

template <class Threads>
VMM_PORTABLE bool decode_tile(std::byte* data, const TileHeader& header, UnpackingMemory& shared) {
  if (!find_column_starts<Threads>(header, shared)) return false;
  Threads::step([&](std::uint32_t column) {
    const SymbolTable& symbols = shared.directory.symbols;
    const std::uint32_t start = shared.column_starts[column];
    Column values;
    if (!has_halves(header) ||
        !try_to_decode_halves(values, shared.tile, header, symbols, column, start)) {
      values = read_planes(shared.tile, header, column);
      read_quotients(values, shared.tile, header, start);
      translate(values, header.value_bits, symbols);
    }
    store_column(data, column, values);
  });
  return true;
}

template <class Threads>
VMM_PORTABLE void fill(std::byte* data, std::uint32_t size, std::uint64_t pattern) {
  Threads::step([&](std::uint32_t column) {
    for (std::uint32_t index = column; index < cells_in(size); index += columns) {
      store_cell(data, size, index, cell_of(pattern, pattern));
    }
  });
}

/// What is wrong with packed bytes. Damage that leaves them well formed takes a digest to find.
enum class Damage { none, sizes, directory, tile };

template <class Threads>
VMM_PORTABLE Damage unpack_tiled(const Frame& frame, UnpackingMemory& shared) {
  Threads::receive(&shared.directory, frame.packed, directory_bytes);
  if (!describes(shared.directory, frame)) return Damage::directory;

  const std::byte* packed = frame.packed + directory_bytes;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    const TileHeader header = shared.directory.tiles[tile];
    std::byte* const data = tile_data(frame, tile);
    if (is_coded(header)) {
      Threads::receive(&shared.tile, packed, header.size);
      if (!decode_tile<Threads>(data, header, shared)) return Damage::tile;
    } else if (header.size == 0) {
      fill<Threads>(data, tile_bytes, 0);
    } else {
      Threads::receive(data, packed, tile_bytes);
    }
    packed += header.size;
  }
  Threads::receive(tile_data(frame, whole_tiles(frame)), packed, tail_size(frame));
  return Damage::none;
}

/// Writes the `size` bytes at `data`, or those before the first damaged tile.
template <class Threads>
VMM_PORTABLE Damage unpack(const Frame& frame, UnpackingMemory& shared) {
  if (frame.packed_size == 0) {
    fill<Threads>(frame.data, frame.size, frame.pattern);
  } else if (is_plain(frame)) {
    Threads::receive(frame.data, frame.packed, frame.size);
  } else {
    return is_tiled(frame) ? unpack_tiled<Threads>(frame, shared) : Damage::sizes;
  }
  return Damage::none;
}

}  // namespace vmm::detail::coding
