#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "vmm/detail/allocator/block.hpp"
#include "vmm/detail/base/arithmetic.hpp"

namespace vmm::detail {

/// Live blocks by address. Open addressing makes a lookup one cache miss where
/// `std::unordered_map` has several, which is what keeps a million blocks as fast as a few.
class BlockTable {
 public:
  [[nodiscard]] Block* find(const void* data) const noexcept { return slots_[slot_of(data)].block; }

  /// Makes room, so that the next `insert` cannot fail.
  void reserve_one() {
    if (2 * (count_ + 1) > slots_.size()) grow();
  }

  void insert(Block& block) noexcept {
    slots_[slot_of(block.data)] = {block.data, &block};
    ++count_;
  }

  void erase(const Block& block) noexcept {
    const std::size_t mask = slots_.size() - 1;
    std::size_t gap = slot_of(block.data);
    for (std::size_t i = (gap + 1) & mask; slots_[i].block != nullptr; i = (i + 1) & mask) {
      if (((i - home_of(slots_[i].data)) & mask) < ((i - gap) & mask)) continue;
      slots_[gap] = slots_[i];
      gap = i;
    }
    slots_[gap] = {};
    --count_;
  }

 private:
  struct Slot {
    const void* data = nullptr;
    Block* block = nullptr;
  };

  [[gnu::noinline]] void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.block != nullptr) slots_[slot_of(slot.data)] = slot;
    }
  }

  [[nodiscard]] std::size_t home_of(const void* data) const noexcept {
    constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    std::uint64_t hash = address_of(data) / buffer_alignment * golden_ratio;
    hash = (hash ^ (hash >> 32U)) * golden_ratio;
    return hash >> (64 - std::countr_zero(slots_.size()));
  }

  /// Where `data` is, or would go.
  [[nodiscard]] std::size_t slot_of(const void* data) const noexcept {
    std::size_t i = home_of(data);
    while (slots_[i].block != nullptr && slots_[i].data != data) i = (i + 1) & (slots_.size() - 1);
    return i;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(64);
  std::size_t count_ = 0;
};

}  // namespace vmm::detail
