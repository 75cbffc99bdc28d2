#pragma once

#include <cstdint>
#include <cstring>

#include "vmm/detail/codec/portable.hpp"

namespace vmm::detail::coding {

/// The most that a GPU thread loads or stores at once.
struct alignas(16) Cell {
  std::uint32_t words[4];
};

inline constexpr std::uint32_t cell_bytes = sizeof(Cell);

/// A frame is read as rows of this many cells. On a GPU, each thread of a block takes one column.
inline constexpr std::uint32_t columns = 256;

/// How many cells it takes to hold `size` bytes.
VMM_PORTABLE constexpr std::uint32_t cells_in(std::uint32_t size) {
  return (size + cell_bytes - 1) / cell_bytes;
}

/// `size`, rounded up to whole cells.
VMM_PORTABLE constexpr std::uint32_t padded(std::uint32_t size) {
  return cells_in(size) * cell_bytes;
}

/// Two 64-bit words as a cell.
VMM_PORTABLE Cell cell_of(std::uint64_t low, std::uint64_t high) {
  return {{static_cast<std::uint32_t>(low), static_cast<std::uint32_t>(low >> 32),
           static_cast<std::uint32_t>(high), static_cast<std::uint32_t>(high >> 32)}};
}

/// The bits that are set in any word of `a` XOR `b`: zero if the cells are equal.
VMM_PORTABLE std::uint32_t difference(const Cell& a, const Cell& b) {
  return (a.words[0] ^ b.words[0]) | (a.words[1] ^ b.words[1]) | (a.words[2] ^ b.words[2]) |
         (a.words[3] ^ b.words[3]);
}

VMM_PORTABLE bool is_cell_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % cell_bytes == 0;
}

/// Cell `index` of `data`, which is aligned and holds all of that cell.
VMM_PORTABLE Cell load_aligned(const void* data, std::uint32_t index) {
#if VMM_DEVICE_PASS
  return static_cast<const Cell*>(data)[index];  // nvcc would copy byte by byte for memcpy.
#else
  Cell cell;
  std::memcpy(&cell, static_cast<const Cell*>(data) + index, cell_bytes);
  return cell;
#endif
}

VMM_PORTABLE void store_aligned(void* data, std::uint32_t index, const Cell& cell) {
#if VMM_DEVICE_PASS
  static_cast<Cell*>(data)[index] = cell;
#else
  std::memcpy(static_cast<Cell*>(data) + index, &cell, cell_bytes);
#endif
}

/// Drops the cell's first byte and appends `byte`. Indexing its bytes instead would push the cell
/// out of a GPU's registers.
VMM_PORTABLE Cell shift_in(const Cell& cell, std::uint32_t byte) {
  return {{cell.words[0] >> 8 | cell.words[1] << 24, cell.words[1] >> 8 | cell.words[2] << 24,
           cell.words[2] >> 8 | cell.words[3] << 24, cell.words[3] >> 8 | byte << 24}};
}

/// Cell `index` of `size` bytes at any alignment. What lies past the end is taken from `padding`.
VMM_PORTABLE Cell load_cell(const void* data, std::uint32_t size, std::uint32_t index,
                            const Cell& padding = {}) {
  if (index < size / cell_bytes && is_cell_aligned(data)) return load_aligned(data, index);
  const auto* bytes = static_cast<const std::uint8_t*>(data);
  Cell cell = padding;
  VMM_NO_UNROLL
  for (std::uint32_t at = index * cell_bytes; at < (index + 1) * cell_bytes; ++at) {
    cell = shift_in(cell, at < size ? bytes[at] : cell.words[0]);
  }
  return cell;
}

/// Sets cell `index` of `size` bytes at any alignment. What would lie past the end is dropped.
VMM_PORTABLE void store_cell(void* data, std::uint32_t size, std::uint32_t index, Cell cell) {
  if (index < size / cell_bytes && is_cell_aligned(data)) return store_aligned(data, index, cell);
  auto* bytes = static_cast<std::uint8_t*>(data);
  VMM_NO_UNROLL
  for (std::uint32_t at = index * cell_bytes; at < (index + 1) * cell_bytes && at < size; ++at) {
    bytes[at] = static_cast<std::uint8_t>(cell.words[0]);
    cell = shift_in(cell, 0);
  }
}

}  // namespace vmm::detail::coding
