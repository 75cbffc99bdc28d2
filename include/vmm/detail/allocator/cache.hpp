#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "vmm/detail/allocator/books.hpp"
#include "vmm/detail/allocator/timelines.hpp"

namespace vmm::detail {

/// Freed memory that is still committed: takes it in, and gives it back to the device. A function
/// that is handed the books' lock gives it up for a while.
template <Backend B>
class Cache {
 public:
  Cache(Books<B>& books, std::size_t cap) : books_(books), timelines_(books.device()), cap_(cap) {}

  [[nodiscard]] Timelines<B>& timelines() noexcept { return timelines_; }
  void set_cap(std::size_t bytes) noexcept { cap_ = bytes; }

  /// Takes a closed block, whose memory is idle after its fence. Without a fence its whole pages go
  /// back at once. The heap must `expect` the fence.
  void accept(Block& block, Lock& lock) noexcept {
    Span<B>& span = span_of<B>(block);
    Tag<B>& tag = span.tag;
    if (tag.sealed) return tag.deferred.push(block);
    if (tag.paused && tag.resident_bytes() == 0) block.fence = {};
    if (span.backup && (tag.paused || tag.frozen)) span.backup->forget(block.range());
    block.notes.reset();

    const bool pending = block.fence.is_pending();
    Block* freed = &block;
    if (span.kind == Span<B>::Kind::heap) {
      freed = &tag.heap.put(block, block.fence);
    } else {
      shelve(block);
    }
    if (pending && cap_ == unlimited) return;
    books_.device().quietly([&] {
      if (!pending) {
        decommit(span.kind == Span<B>::Kind::heap ? tag.heap.claim_pages(*freed, unlimited)
                                                  : unshelve(*freed),
                 lock);
      }
      enforce_cap(lock);
    });
  }

  /// A freed single buffer of `size` bytes whose fence is `usable`.
  template <class Usable>
  [[nodiscard]] static Block* find_single(Tag<B>& tag, std::size_t size, Usable usable) {
    if (tag.properties.shareable) return nullptr;  // Another process may still have it mapped.
    return tag.retiring.find([&](const Block& block) {
      return span_of<B>(block).kind == Span<B>::Kind::fixed && block.size == size &&
             usable(block.fence);
    });
  }

  static Block* unshelve(Block& block) noexcept {
    Tag<B>& tag = span_of<B>(block).tag;
    tag.retiring.remove(block);
    tag.retiring_bytes -= committed_size<B>(block);
    block.state = Block::State::busy;
    return &block;
  }

  /// Notes which fences have been passed, if any block is waiting for one.
  Progress refresh(Lock& lock) {
    const Progress progress = [&] {
      const Unlocked unlocked{lock};
      return timelines_.poll();
    }();
    for (auto& entry : books_.tags()) {
      if (!entry.second.sealed) retire(entry.second, progress);
    }
    return progress;
  }

  /// Gives back cached memory that is idle, until at most `keep` bytes are cached.
  std::size_t trim(std::size_t keep, Lock& lock) {
    refresh(lock);
    return drop(nullptr, keep == 0 ? unlimited : excess(cached_bytes(), keep), lock);
  }

  /// Before a tag grows by `growth` for a request of `size`: gives back idle pages, so that holes
  /// between its buffers never hold much more than it has ever had live.
  void offset_growth(Tag<B>& tag, std::size_t growth, std::size_t size, Lock& lock) {
    const std::size_t peak = std::max(tag.peak_live_bytes, tag.counters.live_bytes + size);
    const std::size_t spare = std::max(peak / 32 * 3, 128 * books_.device().granularity());
    drop(&tag, excess(tag.resident_bytes() + growth, peak + spare), lock);
  }

  /// Gives back all the cache of a tag that the caller has sealed, on an idle device.
  void drain(Tag<B>& tag, Lock& lock) {
    retire(tag, Progress::everything());
    while (Block* block = claim(tag, unlimited)) decommit(block, lock);
  }

  /// Runs `attempt`, with the lock held, until it does not run out of memory. In between it gives
  /// back what is idle, and then waits for frees on streams: only until the shortfall is made up,
  /// and only for those that came before the first failure.
  template <class Attempt>
  auto under_pressure(Tag<B>* tag, Lock& lock, Attempt attempt) {
    std::optional<std::uint64_t> horizon;
    while (true) {
      const std::uint64_t drops = drops_;
      try {
        return attempt();
      } catch (const OutOfMemory& error) {
        if (error.resource() != Resource::quota && error.resource() != Resource::device) throw;
        if (!horizon) horizon = timelines_.now();
        const bool own_limit = tag != nullptr && tag->funding.resident->room() < error.requested();
        relieve(own_limit ? tag : nullptr, error, *horizon, lock);
        if (drops == drops_) throw;
      }
    }
  }

  /// Waits until the streams have passed `fences`.
  void await(const FenceSet& fences, Lock& lock) {
    for (useconds_t nap = first_nap;; nap = std::min(2 * nap, longest_nap)) {
      const Progress progress = refresh(lock);
      const auto passed = [&](Fence fence) { return progress.has_passed(fence); };
      if (std::all_of(fences.begin(), fences.end(), passed)) return;
      const Unlocked unlocked{lock};
      ::usleep(nap);
    }
  }

  /// Forgets a heap segment that has nothing committed.
  void remove_if_empty(Span<B>& span, Lock& lock) noexcept {
    if (!span.tag.heap.remove_if_empty(span)) return;
    span.tag.heap_addresses -= span.chunks.size();
    books_.remove_span(span, lock);
  }

 private:
  static constexpr useconds_t first_nap = 10;
  static constexpr useconds_t longest_nap = 500;

  static void shelve(Block& block) noexcept {
    Tag<B>& tag = span_of<B>(block).tag;
    block.state = Block::State::free;
    tag.retiring.push(block);
    tag.retiring_bytes += committed_size<B>(block);
  }

  static void retire(Tag<B>& tag, const Progress& progress) noexcept {
    tag.heap.retire(progress);
    tag.retiring.find([&](Block& block) {
      if (progress.has_passed(block.fence)) block.fence = {};
      return false;
    });
  }

  [[nodiscard]] std::size_t cached_bytes() const noexcept {
    std::size_t total = 0;
    for (const auto& entry : books_.tags()) total += entry.second.cached_bytes();
    return total;
  }

  void enforce_cap(Lock& lock) {
    if (cap_ != unlimited && cached_bytes() > cap_) trim(cap_, lock);
  }

  /// Idle memory of about `bytes`, as a busy block.
  Block* claim(Tag<B>& tag, std::size_t bytes) {
    if (Block* single = tag.retiring.find([](const Block& b) { return !b.fence.is_pending(); })) {
      return unshelve(*single);
    }
    return tag.heap.claim_any_pages(books_.device().granularity(), bytes);
  }

  /// Gives back a busy block, if there is one, and returns its size. On failure it stays cached, or
  /// is held if some of it could not be mapped again.
  std::size_t decommit(Block* block, Lock& lock) {
    if (block == nullptr) return 0;
    Span<B>& span = span_of<B>(*block);
    const Visit<B> visit{books_, span.tag};
    const bool in_heap = span.kind == Span<B>::Kind::heap;
    const Range range = block->range();
    const std::size_t bytes = committed_size<B>(*block);
    ++dropping_;
    try {
      const Unlocked unlocked{lock};
      span.chunks.decommit(range);
    } catch (...) {
      --dropping_;
      if (span.kind != Span<B>::Kind::growable && !span.chunks.is_committed(range)) {
        block->requested = bytes;
        span.tag.hold(*block);
      } else {
        in_heap ? static_cast<void>(span.tag.heap.put(*block, {})) : shelve(*block);
      }
      throw;
    }
    --dropping_;
    ++drops_;
    if (in_heap) {
      span.tag.heap.put_hole(*block);
      remove_if_empty(span, lock);
    } else {
      books_.remove_span(span, lock);
    }
    return bytes;
  }

  /// Gives back up to about `bytes` of idle memory, from one tag or from any.
  std::size_t drop(Tag<B>* only, std::size_t bytes, Lock& lock) {
    std::size_t dropped = 0;
    for (auto& entry : books_.tags()) {
      Tag<B>& tag = entry.second;
      if (only != nullptr && only != &tag) continue;
      while (dropped < bytes && (!tag.sealed || only != nullptr)) {
        Block* block = claim(tag, bytes - dropped);
        if (block == nullptr) break;
        dropped += decommit(block, lock);
      }
    }
    return dropped;
  }

  /// It polls, because any stream may be the first to make room, and a poll reports a fault.
  void relieve(Tag<B>* only, const OutOfMemory& error, std::uint64_t horizon, Lock& lock) {
    // The device's figure is only a hint: it can refuse what it says is free.
    std::size_t shortfall = std::max<std::size_t>(excess(error.requested(), error.available()), 1);
    for (useconds_t nap = first_nap;; nap = std::min(2 * nap, longest_nap)) {
      const std::size_t cached = only != nullptr ? only->cached_bytes() : cached_bytes();
      if (cached < shortfall && dropping_ == 0) return;
      const std::uint64_t drops = drops_;
      const Progress progress = refresh(lock);
      drop(only, shortfall, lock);
      const bool waiting = std::any_of(progress.busy.begin(), progress.busy.end(),
                                       [&](Fence passed) { return passed.tick < horizon; });
      if (drops != drops_ || (!waiting && dropping_ == 0)) return;
      const Unlocked unlocked{lock};
      ::usleep(nap);
    }
  }

  Books<B>& books_;
  Timelines<B> timelines_;
  std::size_t cap_;
  int dropping_ = 0;         // Threads that are giving memory back now.
  std::uint64_t drops_ = 0;  // How often that has been done.
};

}  // namespace vmm::detail
