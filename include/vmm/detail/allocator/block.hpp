#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/fence.hpp"

namespace vmm::detail {

struct Segment;

/// What only few buffers have.
struct StreamUses {
  FenceSet fences;        ///< On streams other than the one that it will be freed on.
  bool in_graph = false;  ///< A captured graph has its address.
};

/// Consecutive addresses of a segment that are in one state. A buffer is a live block.
struct Block {
  enum class State : std::uint8_t {
    live,
    freeing,  ///< A thread is freeing it, and has given up the lock.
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
  std::unique_ptr<StreamUses> uses = {};

  [[nodiscard]] bool is_occupied() const noexcept { return state <= State::held; }

  [[nodiscard]] bool is_in_graph() const noexcept { return uses && uses->in_graph; }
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

  /// Removes the first block and returns it; null if there is none.
  Block* pop() noexcept {
    Block* block = front_;
    if (block != nullptr) remove(*block);
    return block;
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
