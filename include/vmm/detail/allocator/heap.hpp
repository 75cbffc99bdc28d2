#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/block.hpp"
#include "vmm/detail/allocator/segment.hpp"
#include "vmm/detail/allocator/size_bins.hpp"
#include "vmm/detail/base/arithmetic.hpp"

namespace vmm::detail {

/// Who wants a block, and so which fences it need not wait for.
struct Requester {
  std::optional<std::uint64_t> stream = {};  ///< Its own, if it has a stream.
  FenceSet awaited = {};                     ///< Those that its stream was made to wait for.

  [[nodiscard]] bool can_use(Fence fence) const noexcept {
    return fence.stream == stream || awaited.covers(fence);
  }
};

/// Cuts a tag's segments into blocks. It makes no driver call: the caller holds the lock, and
/// commits or decommits the pages that it is handed as busy blocks. A call that throws has changed
/// nothing.
///
/// A free block that is still behind a fence is not joined to its neighbours until someone needs
/// them together, so an early free never has to wait for a later one.
class Heap {
 public:
  [[nodiscard]] std::size_t free_bytes() const noexcept { return free_bytes_; }
  /// The part of `free_bytes` that is behind a fence.
  [[nodiscard]] std::size_t pending_bytes() const noexcept { return pending_bytes_; }

  /// Adds a segment that has nothing committed.
  void add(Segment& segment) {
    if (!holes_) holes_ = std::make_unique<SizeBins>();
    if (!idle_) idle_ = std::make_unique<SizeBins>();
    reserve_spare_blocks();
    Block& hole = make_block();
    hole.data = segment.data;
    hole.size = segment.region.size();
    hole.segment = &segment;
    segment.first = &hole;
    add_to_bins(hole);
  }

  /// Forgets `segment` if it is all one hole.
  bool remove_if_empty(Segment& segment) noexcept {
    Block& block = *segment.first;
    if (block.state != State::hole || block.after != nullptr) return false;
    remove_from_bins(block);
    spare_.push(block);
    return true;
  }

  /// The closest fit that is idle, or was freed on `stream`, unless over `slack` would be left.
  Block* take(std::size_t size, std::optional<std::uint64_t> stream,
              std::size_t slack = unlimited) {
    if (!idle_) return nullptr;
    Block* best = idle_->fit(size);
    if (const SizeBins* own = stream ? pending_on(*stream) : nullptr) {
      Block* block = own->fit(size);
      if (block != nullptr && (best == nullptr || block->size <= best->size)) best = block;
    }
    return best != nullptr && best->size - size <= slack ? &take_run(*best, size) : nullptr;
  }

  /// The start of the shortest run of free neighbours that holds `size` bytes, has a pending block
  /// in it, and has only fences that are `usable`.
  template <class Usable>
  Block* find_run(std::size_t size, Usable usable) const {
    const auto fits = [&](const Block* b) { return is_free(b) && usable(b->fence); };
    Block* best = nullptr;
    std::size_t least = unlimited;
    for (const auto& entry : pending_) {
      entry.second.find(0, [&](Block& block) {
        Block* start = fits(block.before) ? block.before : &block;
        // Each run is measured once, from its first pending block.
        if (!fits(&block) || fits(start->before)) return false;
        if (start != &block && start->fence.is_pending()) return false;
        std::size_t length = 0;
        for (const Block* b = start; fits(b); b = b->after) length += b->size;
        if (length >= size && length < least) {
          best = start;
          least = length;
        }
        return false;
      });
    }
    return best;
  }

  /// Makes a live block of the `size` free bytes from `start` on.
  Block& take_run(Block& start, std::size_t size) {
    reserve_spare_blocks();
    remove_from_bins(start);
    while (start.size < size) {
      Block& next = *start.after;
      remove_from_bins(next);
      start.fence = next.fence;  // What is cut off below is the last block's.
      merge(start, next);
    }
    if (start.size > size) add_to_bins(split(start, size));
    start.state = State::live;
    return start;
  }

  /// Frees the start of a block that `take_run` has just made, up to an aligned address, and
  /// returns the rest.
  Block& align(Block& block, std::size_t alignment) noexcept {
    const std::size_t gap = round_up(address_of(block.data), alignment) - address_of(block.data);
    if (gap == 0) return block;
    Block& aligned = split(block, gap);
    put(block, {});
    return aligned;
  }

  /// Makes sure that `put` cannot fail for a fence on `stream`.
  void prepare_for_stream(std::uint64_t stream) {
    if (pending_on(stream) == nullptr) add_stream(stream);
  }

  /// Takes back a live or busy block as free. Returns the block that it became part of.
  Block& put(Block& block, Fence fence) noexcept {
    block.fence = fence;
    if (!fence.is_pending()) return coalesce(block, State::free);
    block.state = State::free;
    add_to_bins(block);
    return block;
  }

  /// Takes back a busy block whose pages are not committed.
  void put_hole(Block& block) noexcept { coalesce(block, State::hole); }

  /// Makes the blocks whose fences have been passed idle.
  void clear_passed_fences(const FenceProgress& progress) noexcept {
    for (auto& entry : pending_) {
      entry.second.find(0, [&](Block& block) {
        if (progress.has_passed(block.fence)) {
          remove_from_bins(block);
          put(block, {});
        }
        return false;
      });
    }
    constexpr std::size_t streams_worth_keeping = 16;
    if (pending_.size() > streams_worth_keeping) {
      std::erase_if(pending_, [](const auto& entry) { return entry.second.empty(); });
      last_stream_ = nullptr;
    }
  }

  /// The fewest pages of size `page` whose commit gives `requester` room for `size` bytes, as a
  /// busy block; null if it takes another segment.
  Block* take_hole(std::size_t size, std::size_t page, const Requester& requester) {
    const auto usable_from = [&](const Block* b, Block* Block::* step) {
      std::size_t length = 0;
      for (; is_free(b) && requester.can_use(b->fence); b = b->*step) length += b->size;
      return length;
    };
    Block* best = nullptr;
    std::size_t least = unlimited;
    if (!holes_) return nullptr;
    holes_->find(0, [&](Block& hole) {
      if (hole.segment->chunk_size != page) return false;
      const std::size_t lacking = excess(size, usable_from(hole.before, &Block::before));
      if (lacking > hole.size + usable_from(hole.after, &Block::after)) return false;
      const std::size_t needed = std::clamp(round_up(lacking, page), page, hole.size);
      if (needed < least) {
        best = &hole;
        least = needed;
      }
      return false;
    });
    return best != nullptr ? &cut_out(*best, {0, least}) : nullptr;
  }

  /// The whole pages of an idle free block, up to `bytes` rounded up, as a busy block.
  Block* take_pages(Block& block, std::size_t bytes) {
    const std::size_t page = block.segment->chunk_size;
    const Range range = range_of(block);
    const std::size_t end = round_down(range.end, page);
    const std::size_t whole = excess(end, round_up(range.begin, page));
    if (whole == 0 || block.fence.is_pending()) return nullptr;
    const std::size_t size = round_up(std::min(bytes, whole), page);
    return &cut_out(block, {end - size - range.begin, end - range.begin});
  }

  /// The same for the smallest such block, since large ones are the more useful to keep.
  Block* take_any_pages(std::size_t smallest_page, std::size_t bytes) {
    Block* claimed = nullptr;
    if (!idle_) return nullptr;
    idle_->find(smallest_page, [&](Block& b) { return (claimed = take_pages(b, bytes)); });
    return claimed;
  }

 private:
  using State = Block::State;

  static bool is_free(const Block* block) noexcept {
    return block != nullptr && block->state == State::free;
  }

  /// No operation splits more than twice, so after this none can fail.
  void reserve_spare_blocks() {
    if (spare_.front() == nullptr || spare_.front()->next == nullptr) add_spare_blocks();
  }

  [[gnu::noinline]] void add_spare_blocks() {
    for (Block& block : storage_.emplace_back(128)) spare_.push(block);
  }

  [[gnu::noinline]] void add_stream(std::uint64_t stream) { pending_.try_emplace(stream); }

  Block& make_block() noexcept {
    Block& block = *spare_.front();
    spare_.remove(block);
    return block = Block{};
  }

  SizeBins* pending_on(std::uint64_t stream) noexcept {
    if (last_stream_ == nullptr || last_stream_->first != stream) {
      const auto found = pending_.find(stream);
      if (found == pending_.end()) return nullptr;
      last_stream_ = &*found;
    }
    return &last_stream_->second;
  }

  SizeBins& bins_of(const Block& block) noexcept {
    if (block.state == State::hole) return *holes_;
    return block.fence.is_pending() ? *pending_on(block.fence.stream) : *idle_;
  }

  void add_to_bins(Block& block) noexcept {
    bins_of(block).add(block);
    if (block.state == State::hole) return;
    free_bytes_ += block.size;
    if (block.fence.is_pending()) pending_bytes_ += block.size;
  }

  void remove_from_bins(Block& block) noexcept {
    bins_of(block).remove(block);
    if (block.state == State::hole) return;
    free_bytes_ -= block.size;
    if (block.fence.is_pending()) pending_bytes_ -= block.size;
  }

  /// Cuts a block that is in no bin after `size` bytes, and returns the rest.
  Block& split(Block& block, std::size_t size) noexcept {
    Block& rest = make_block();
    rest.data = block.data + size;
    rest.size = std::exchange(block.size, size) - size;
    rest.segment = block.segment;
    rest.fence = block.fence;
    rest.state = block.state;
    rest.before = &block;
    rest.after = std::exchange(block.after, &rest);
    if (rest.after != nullptr) rest.after->before = &rest;
    return rest;
  }

  void merge(Block& block, Block& next) noexcept {
    block.size += next.size;
    block.after = next.after;
    if (block.after != nullptr) block.after->before = &block;
    spare_.push(next);
  }

  /// Makes a busy block of `part` of a free block or a hole.
  Block& cut_out(Block& block, Range part) {
    reserve_spare_blocks();
    remove_from_bins(block);
    if (part.end != block.size) add_to_bins(split(block, part.end));
    Block& busy = part.begin != 0 ? split(block, part.begin) : block;
    if (&busy != &block) add_to_bins(block);
    busy.state = State::busy;
    return busy;
  }

  /// Puts a block that has no fence in its bin, joined to the neighbours that are like it.
  [[gnu::noinline]] Block& coalesce(Block& block, State state) noexcept {
    const auto joins = [&](const Block* other) {
      return other != nullptr && other->state == state && !other->fence.is_pending();
    };
    Block* whole = &block;
    block.state = state;
    if (joins(block.after)) {
      remove_from_bins(*block.after);
      merge(block, *block.after);
    }
    if (joins(block.before)) {
      whole = block.before;
      remove_from_bins(*whole);
      merge(*whole, block);
    }
    add_to_bins(*whole);
    return *whole;
  }

  // Bins take 13 KiB each, so a tag has none until it has a heap segment.
  std::unique_ptr<SizeBins> idle_;
  std::unique_ptr<SizeBins> holes_;
  std::map<std::uint64_t, SizeBins> pending_;  // By stream.
  decltype(pending_)::value_type* last_stream_ = nullptr;
  std::size_t free_bytes_ = 0;
  std::size_t pending_bytes_ = 0;
  std::vector<std::vector<Block>> storage_;
  BlockList spare_;
};

}  // namespace vmm::detail
