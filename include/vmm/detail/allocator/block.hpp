#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "vmm/detail/allocator/fence.hpp"
#include "vmm/detail/range.hpp"
#include "vmm/mark.hpp"

namespace vmm::detail {

inline constexpr std::size_t block_alignment = 256;

struct Block;

/// A reservation, as the heap sees it: tiled by blocks from `first` on.
struct Segment {
  std::byte* data = nullptr;
  std::size_t page = 0;
  Block* first = nullptr;
};

/// What only few buffers have.
struct BlockNotes {
  RangeMap<Mark> marks;
  FenceSet uses;          ///< On streams other than the one it will be freed on.
  bool in_graph = false;  ///< A captured graph has its address.
};

struct Block {
  enum class State : std::uint8_t {
    live,
    leaving,  ///< Being freed.
    held,     ///< Freed, but a graph or a refused wait still needs it.
    free,     ///< Committed, and reusable once `fence` is passed.
    hole,     ///< Whole pages that are not committed.
    busy,     ///< Whole pages that a thread is committing or decommitting.
  };

  std::byte* data = nullptr;
  std::size_t size = 0;
  Block* before = nullptr;  ///< The neighbours in the segment.
  Block* after = nullptr;
  Block* previous = nullptr;  ///< The neighbours in whichever list the block is on.
  Block* next = nullptr;
  Segment* segment = nullptr;
  Fence fence = {};
  State state = State::hole;
  std::size_t requested = 0;
  std::uint64_t serial = 0;  ///< Tells this buffer from a later one at the same address.
  std::unique_ptr<BlockNotes> notes = {};

  [[nodiscard]] bool is_occupied() const noexcept { return state <= State::held; }

  [[nodiscard]] Range range() const noexcept {
    const auto offset = static_cast<std::size_t>(data - segment->data);
    return {offset, offset + size};
  }

  BlockNotes& annotate() {
    if (!notes) notes = std::make_unique<BlockNotes>();
    return *notes;
  }
};

/// A list that runs through the blocks themselves, so that adding to it cannot fail.
class BlockList {
 public:
  [[nodiscard]] Block* front() const noexcept { return front_; }

  void push(Block& block) noexcept {
    block.previous = nullptr;
    block.next = front_;
    if (front_ != nullptr) front_->previous = &block;
    front_ = &block;
  }

  void remove(Block& block) noexcept {
    (block.previous != nullptr ? block.previous->next : front_) = block.next;
    if (block.next != nullptr) block.next->previous = block.previous;
  }

  /// The first block that `test` accepts. It may remove the block that it is given.
  template <class Test>
  Block* find(Test test) const {
    for (Block* block = front_; block != nullptr;) {
      Block* next = block->next;
      if (test(*block)) return block;
      block = next;
    }
    return nullptr;
  }

 private:
  Block* front_ = nullptr;
};

}  // namespace vmm::detail
