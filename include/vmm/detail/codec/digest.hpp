#pragma once

// The digest is three rounds of the NH hash, each of which reduces columns of cells to 32 bytes
// apiece. Two different frames collide with probability at most 3 * 2^-128: see docs/coding.md.

#include <sys/random.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

#include "vmm/detail/codec/cell.hpp"
#include "vmm/detail/codec/frame.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {
namespace coding {

/// A column is hashed this many times, with the key moved on by one cell each time.
inline constexpr std::uint32_t hashes = sizeof(Digest) / sizeof(std::uint64_t);
inline constexpr std::uint32_t digest_cells = sizeof(Digest) / cell_bytes;

inline constexpr std::uint32_t frame_rows = frame_bytes / cell_bytes / columns;
inline constexpr std::uint32_t second_columns = 16;

/// What the first round leaves for the second, and the second for the third.
struct DigestRounds {
  static constexpr std::uint32_t second_cells = columns * digest_cells;
  static constexpr std::uint32_t third_cells = second_columns * digest_cells + 1;

  Cell second[second_cells];
  Cell third[third_cells];  ///< The last holds the frame's size.
};

}  // namespace coding

/// Random bytes that choose one digest function. The collision bound holds for data that does not
/// depend on them.
struct DigestKey {
  static constexpr std::uint32_t overhang = coding::hashes - 1;

  coding::Cell first[coding::frame_rows + overhang];
  coding::Cell second[coding::DigestRounds::second_cells / coding::second_columns + overhang];
  coding::Cell third[coding::DigestRounds::third_cells + overhang];
};

static_assert(sizeof(DigestKey) < 4000, "a kernel takes at most 4 KiB of arguments");

namespace coding {

/// Adds one cell of a column to its hashes. `key` points at the key for the cell's row.
VMM_PORTABLE void absorb(Digest& sums, const Cell& cell, const Cell* key) {
  VMM_UNROLL
  for (std::uint32_t i = 0; i < hashes; ++i) {
    const std::uint32_t a = cell.words[0] + key[i].words[0];
    const std::uint32_t b = cell.words[1] + key[i].words[1];
    const std::uint32_t c = cell.words[2] + key[i].words[2];
    const std::uint32_t d = cell.words[3] + key[i].words[3];
    sums.words[i] += std::uint64_t{a} * b + std::uint64_t{c} * d;
  }
}

/// Hashes one column of `size` bytes that are read as rows of `width` cells.
VMM_PORTABLE Digest hash_column(const Cell* key, const void* data, std::uint32_t size,
                                std::uint32_t width, std::uint32_t column) {
  Digest sums;
  for (std::uint32_t index = column; index < cells_in(size); index += width, ++key) {
    absorb(sums, load_cell(data, size, index), key);
  }
  return sums;
}

/// Stores the hashes of a column in the input of the next round.
VMM_PORTABLE void pass_on(Cell* next, std::uint32_t column, const Digest& sums) {
  const std::uint32_t index = column * digest_cells;
  next[index] = cell_of(sums.words[0], sums.words[1]);
  next[index + 1] = cell_of(sums.words[2], sums.words[3]);
}

/// Does the second round for one of `second_columns`.
VMM_PORTABLE void second_round(const DigestKey& key, DigestRounds& rounds, std::uint32_t column) {
  pass_on(rounds.third, column,
          hash_column(key.second, rounds.second, sizeof rounds.second, second_columns, column));
}

/// Gives the digest of a frame of `size` bytes.
VMM_PORTABLE Digest third_round(const DigestKey& key, DigestRounds& rounds, std::uint32_t size) {
  rounds.third[DigestRounds::third_cells - 1] = cell_of(size, 0);
  return hash_column(key.third, rounds.third, sizeof rounds.third, 1, 0);
}

}  // namespace coding

/// A new key from the operating system's random source.
[[nodiscard]] inline DigestKey random_digest_key() {
  DigestKey key{};
  std::span<std::byte> rest = std::as_writable_bytes(std::span{&key, 1});
  while (!rest.empty()) {
    const auto count = ::getrandom(rest.data(), rest.size(), 0);
    if (count >= 0) {
      rest = rest.subspan(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      fail_system(errno, "getrandom");
    }
  }
  return key;
}

/// The digest of at most `frame_bytes` bytes. It does not depend on their address.
[[nodiscard]] inline Digest digest_of(const DigestKey& key, std::span<const std::byte> bytes) {
  using namespace coding;
  if (bytes.size() > frame_bytes) {
    fail(Cause::invalid_argument, "digest: " + format_size(bytes.size()) + " exceeds a frame");
  }
  const auto size = static_cast<std::uint32_t>(bytes.size());
  DigestRounds rounds;
  for (std::uint32_t column = 0; column < columns; ++column) {
    pass_on(rounds.second, column, hash_column(key.first, bytes.data(), size, columns, column));
  }
  for (std::uint32_t column = 0; column < second_columns; ++column) {
    second_round(key, rounds, column);
  }
  return third_round(key, rounds, size);
}

}  // namespace vmm::detail
