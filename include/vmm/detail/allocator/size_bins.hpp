#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "vmm/detail/allocator/block.hpp"

namespace vmm::detail {

/// Blocks sorted into 32 bins per power of two, so that a close fit takes constant time.
class SizeBins {
 public:
  [[nodiscard]] bool empty() const noexcept { return rows_ == 0; }

  void add(Block& block) noexcept {
    const std::size_t bin = bin_of(block.size);
    bins_[bin].push(block);
    columns_[bin / width] |= bit(bin % width);
    rows_ |= bit(bin / width);
  }

  void remove(Block& block) noexcept {
    const std::size_t bin = bin_of(block.size);
    bins_[bin].remove(block);
    if (bins_[bin].front() != nullptr) return;
    columns_[bin / width] &= ~bit(bin % width);
    if (columns_[bin / width] == 0) rows_ &= ~bit(bin / width);
  }

  /// A block of at least `size` bytes, within 3% of the smallest such.
  [[nodiscard]] Block* fit(std::size_t size) const noexcept {
    const std::size_t own = bin_of(size);
    int tries_left = 8;  // The size's own bin holds smaller blocks too.
    for (Block* block = bins_[own].front(); block != nullptr && tries_left-- > 0;
         block = block->next) {
      if (block->size >= size) return block;
    }
    const std::size_t bin = occupied_from(own + 1);
    return bin < bins_.size() ? bins_[bin].front() : nullptr;
  }

  /// Like `BlockList::find`, from the bin of `size` upwards.
  template <class Test>
  Block* find(std::size_t size, Test test) const {
    for (std::size_t bin = occupied_from(bin_of(size)); bin < bins_.size();
         bin = occupied_from(bin + 1)) {
      if (Block* block = bins_[bin].find(test)) return block;
    }
    return nullptr;
  }

 private:
  static constexpr std::size_t width = 32;
  static constexpr std::size_t height = 50;  // Room for `largest_size`, and a row to spare.

  static constexpr std::uint64_t bit(std::size_t n) { return std::uint64_t{1} << n; }

  static constexpr std::size_t bin_of(std::size_t size) {
    const std::size_t units = size / buffer_alignment;
    if (units < width) return units;
    const auto shift = static_cast<std::size_t>(std::countl_zero(width) - std::countl_zero(units));
    return shift * width + (units >> shift);
  }

  [[nodiscard]] std::size_t occupied_from(std::size_t bin) const noexcept {
    std::size_t row = bin / width;
    std::uint64_t columns = columns_[row] & ~(bit(bin % width) - 1);
    if (columns == 0) {
      const std::uint64_t higher = rows_ & ~(bit(row + 1) - 1);
      if (higher == 0) return bins_.size();
      row = static_cast<std::size_t>(std::countr_zero(higher));
      columns = columns_[row];
    }
    return row * width + static_cast<std::size_t>(std::countr_zero(columns));
  }

  std::uint64_t rows_ = 0;
  std::array<std::uint64_t, height> columns_{};
  std::array<BlockList, height * width> bins_{};
};

}  // namespace vmm::detail
