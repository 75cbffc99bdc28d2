#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>

#include "vmm/detail/allocator/fence_tracker.hpp"
#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/region/margin.hpp"

namespace vmm::detail {

/// At least a byte, since the device can refuse what it says is free.
inline std::size_t shortfall_of(const OutOfMemory& error) noexcept {
  return std::max<std::size_t>(excess(error.requested(), error.available()), 1);
}

/// Freed memory that is still committed: takes it in, and gives it back to the device. Every call
/// needs the registry's lock, and one that is handed the lock gives it up for a while.
class Cache {
 public:
  Cache(Registry& registry, std::size_t max_bytes)
      : registry_(registry), fences_(registry.device()), max_bytes_(max_bytes) {}

  /// It needs no lock.
  [[nodiscard]] FenceTracker& fences() noexcept { return fences_; }

  /// For filling new memory without waiting for the user's streams. Null if the device is too full
  /// to make a stream. It needs no lock.
  [[nodiscard]] const AnyStream* fill_stream() try {
    const std::lock_guard lock{making_stream_};
    if (!fill_stream_) fill_stream_.emplace(registry_.device());
    return &*fill_stream_;
  } catch (const OutOfMemory&) {
    return nullptr;
  }

  void set_max_bytes(std::size_t bytes) noexcept { max_bytes_ = bytes; }

  /// Takes a freed block, whose memory is idle after its fence. Without a fence its whole pages go
  /// back at once. The heap must be prepared for the fence's stream.
  void put(Block& block, Lock& lock) noexcept {
    Segment& segment = *block.segment;
    Tag& tag = segment.tag();
    if (tag.quiesced) return tag.deferred.push(block);
    if (tag.extension) {
      const bool is_evicted = tag.physical_bytes() == 0 && tag.access() == Access::none;
      if (is_evicted || tag.extension->is_idle()) block.fence = {};
      tag.extension->on_buffer_freed(segment.data, range_of(block));
    }
    block.uses.reset();

    const bool in_heap = segment.kind == Segment::Kind::heap;
    Block& freed = in_heap ? tag.heap.put(block, block.fence) : put_segment(block);
    if (!freed.fence.is_pending() || max_bytes_ != unlimited) trim_after_put(freed, lock);
  }

  /// Takes the blocks that were freed while the tag was quiesced.
  void put_deferred(Tag& tag, Lock& lock) noexcept {
    BlockList blocks = std::exchange(tag.deferred, {});
    while (Block* block = blocks.pop()) {
      // The heap may have forgotten the stream while the lock was given up.
      if (block->fence.is_pending() &&
          !registry_.device().quietly([&] { tag.heap.prepare_for_stream(block->fence.stream); })) {
        tag.hold(*block);
      } else {
        put(*block, lock);
      }
    }
  }

  /// The block of a cached fixed segment of `size` bytes whose fence is `usable`.
  template <class Usable>
  [[nodiscard]] static Block* find_segment(Tag& tag, std::size_t size, Usable usable) {
    if (tag.properties.shareable) return nullptr;  // Another process may still have it mapped.
    const bool avoids_host = tag.offloaded_bytes() != 0 && !tag.may_overflow();
    return tag.cached_segments.find([&](const Block& block) {
      return block.segment->kind == Segment::Kind::fixed && block.size == size &&
             usable(block.fence) &&
             (!avoids_host || block.segment->region.offloaded(range_of(block)).empty());
    });
  }

  /// Takes the block of a cached segment out of the cache, as a busy block.
  static Block* take_segment(Block& block) noexcept {
    block.segment->tag().cached_segments.remove(block);
    block.state = Block::State::busy;
    return &block;
  }

  /// Asks the streams how far they are, and clears the fences that they have passed.
  FenceProgress poll(Lock& lock) {
    const FenceProgress progress = [&] {
      const Unlocked unlocked{lock};
      return fences_.poll();
    }();
    registry_.for_each_resident_tag([&](Tag& tag) {
      if (!tag.quiesced) clear_passed_fences(tag, progress);
    });
    return progress;
  }

  /// Waits until the streams have passed `fences`.
  void wait_for(const FenceSet& fences, Lock& lock) {
    for (Backoff backoff;; backoff.sleep(lock)) {
      const FenceProgress progress = poll(lock);
      const auto passed = [&](Fence fence) { return progress.has_passed(fence); };
      if (std::ranges::all_of(fences, passed)) return;
    }
  }

  /// Gives back idle memory until at most `keep` bytes are cached, and returns how much.
  std::size_t trim(std::size_t keep, Lock& lock) {
    poll(lock);
    return trim_any_tags(keep == 0 ? unlimited : excess(cached_bytes(), keep), lock);
  }

  /// Before a tag grows by `growth` for a request of `size`: gives back idle pages, so that the
  /// gaps between its buffers never hold much more than it has ever had live.
  void trim_before_growth(Tag& tag, std::size_t growth, std::size_t size, Lock& lock) {
    const std::size_t peak = std::max(tag.peak_live_bytes, tag.counters.live_bytes + size);
    const std::size_t spare = std::max(peak / 32 * 3, 128 * registry_.device().granularity());
    trim_tag(tag, excess(tag.physical_bytes() + growth, peak + spare), lock);
  }

  /// Gives back all the idle memory of a tag that the caller has pinned.
  void trim_idle(Tag& tag, Lock& lock) { trim_tag(tag, unlimited, lock); }

  /// Gives back all the cache of a tag that the caller has quiesced, on an idle device.
  void trim_all(Tag& tag, Lock& lock) {
    clear_passed_fences(tag, FenceProgress::everything());
    trim_tag(tag, unlimited, lock);
  }

  /// Runs `attempt`, with the lock held, until it does not run out of memory. In between it gives
  /// back what is idle, and then waits for frees on streams: only until the shortfall is made up,
  /// and only for those that came before the first failure. `tag` is the one that grows, or null.
  template <class Attempt>
  auto retry_when_full(Tag* tag, Lock& lock, Attempt attempt) {
    std::optional<std::uint64_t> first_failure;
    while (true) {
      const std::uint64_t decommits = decommits_done_;
      try {
        return attempt();
      } catch (const OutOfMemory& error) {
        if (!is_device_shortage(error)) throw;
        if (!first_failure) first_failure = fences_.now();
        make_room(tag, error, *first_failure, lock);
        if (decommits == decommits_done_) throw;
      }
    }
  }

  /// Removes a heap segment if it has nothing committed.
  void remove_if_empty(Segment& segment, Lock& lock) noexcept {
    if (segment.tag().heap.remove_if_empty(segment)) registry_.remove_segment(segment, lock);
  }

 private:
  struct Backoff {
    useconds_t microseconds = 10;

    void sleep(Lock& lock) {
      const Unlocked unlocked{lock};
      ::usleep(std::exchange(microseconds, std::min<useconds_t>(2 * microseconds, 500)));
    }
  };

  [[gnu::noinline]] void trim_after_put(Block& freed, Lock& lock) noexcept {
    registry_.device().quietly([&] {
      if (!freed.fence.is_pending()) {
        Segment& segment = *freed.segment;
        const bool in_heap = segment.kind == Segment::Kind::heap;
        decommit(in_heap ? segment.tag().heap.take_pages(freed, unlimited) : take_segment(freed),
                 lock);
      }
      if (max_bytes_ != unlimited && cached_bytes() > max_bytes_) trim(max_bytes_, lock);
    });
  }

  static Block& put_segment(Block& block) noexcept {
    block.state = Block::State::free;
    block.segment->tag().cached_segments.push(block);
    return block;
  }

  static void clear_passed_fences(Tag& tag, const FenceProgress& progress) noexcept {
    tag.heap.clear_passed_fences(progress);
    for (Block* block = tag.cached_segments.front(); block != nullptr; block = block->next) {
      if (progress.has_passed(block->fence)) block->fence = {};
    }
  }

  [[nodiscard]] std::size_t cached_bytes() const {
    std::size_t total = 0;
    registry_.for_each_resident_tag([&](const Tag& tag) { total += tag.cached_bytes(); });
    return total;
  }

  /// Idle memory of about `bytes`, as a busy block; null if there is none.
  Block* take_idle(Tag& tag, std::size_t bytes) {
    Block* idle = tag.cached_segments.find([](const Block& b) { return !b.fence.is_pending(); });
    if (idle != nullptr) return take_segment(*idle);
    return tag.heap.take_any_pages(registry_.device().granularity(), bytes);
  }

  /// Decommits a busy block, if there is one, and returns the bytes that went back to the device.
  std::size_t decommit(Block* block, Lock& lock) {
    if (block == nullptr) return 0;
    Segment& segment = *block->segment;
    const TagPin pin{registry_, segment.tag()};
    const Range range = range_of(*block);
    std::size_t bytes = committed_size(*block);
    ++decommits_running_;
    try {
      if (segment.tag().has_aliases && segment.kind == Segment::Kind::growable) {
        bytes = RegionImpl::exclusive_bytes(std::array{&std::as_const(segment.region)});
      }
      const Unlocked unlocked{lock};
      segment.region.decommit(range);
    } catch (...) {
      --decommits_running_;
      keep_after_failure(*block);
      throw;
    }
    --decommits_running_;
    ++decommits_done_;
    if (segment.kind == Segment::Kind::heap) {
      segment.tag().heap.put_hole(*block);
      remove_if_empty(segment, lock);
    } else {
      registry_.remove_segment(segment, lock);
    }
    return bytes;
  }

  /// A block that could not be decommitted stays cached, or is held if it is no longer all mapped.
  static void keep_after_failure(Block& block) {
    Segment& segment = *block.segment;
    if (segment.kind != Segment::Kind::growable && !segment.region.is_committed(range_of(block))) {
      block.requested = block.size;
      segment.tag().hold(block);
    } else if (segment.kind == Segment::Kind::heap) {
      segment.tag().heap.put(block, {});
    } else {
      put_segment(block);
    }
  }

  /// Gives back up to about `bytes` of the idle memory of a tag that the caller has pinned or
  /// quiesced.
  void trim_tag(Tag& tag, std::size_t bytes, Lock& lock) {
    for (std::size_t released = 0; released < bytes;) {
      Block* block = take_idle(tag, bytes - released);
      if (block == nullptr) return;
      released += decommit(block, lock);
    }
  }

  /// The same from any tags that are not quiesced. Returns how much.
  std::size_t trim_any_tags(std::size_t bytes, Lock& lock) {
    std::size_t released = 0;
    registry_.for_each_resident_tag([&](Tag& tag) {
      while (released < bytes && !tag.quiesced) {
        Block* block = take_idle(tag, bytes - released);
        if (block == nullptr) return;
        released += decommit(block, lock);
      }
    });
    return released;
  }

  /// Returns once some memory that is in the way of `tag` has gone back, or none can. It polls,
  /// because any stream may be the first to make room, and a poll reports a fault.
  void make_room(Tag* tag, const OutOfMemory& error, std::uint64_t last_tick, Lock& lock) {
    const bool own_limit = tag != nullptr && tag->accounts.resident->room() < error.requested();
    Tag* const only = own_limit ? tag : nullptr;
    const std::size_t shortfall = shortfall_of(error);
    const bool any_room_helps = tag != nullptr && tag->may_overflow();
    for (Backoff backoff;; backoff.sleep(lock)) {
      const std::size_t cached = only != nullptr ? only->cached_bytes() : cached_bytes();
      const bool is_hopeless = cached < shortfall && decommits_running_ == 0;
      if (is_hopeless && (cached == 0 || !any_room_helps)) return;
      const std::uint64_t decommits = decommits_done_;
      const FenceProgress progress = poll(lock);
      if (only != nullptr) {
        trim_tag(*only, shortfall, lock);
      } else {
        trim_any_tags(shortfall, lock);
      }
      if (is_hopeless) return;  // Waiting for frees would not make the request fit.
      const bool frees_pending =
          std::ranges::any_of(progress.busy, [&](Fence passed) { return passed.tick < last_tick; });
      if (decommits != decommits_done_ || (!frees_pending && decommits_running_ == 0)) return;
    }
  }

  Registry& registry_;
  FenceTracker fences_;
  Mutex making_stream_;
  std::optional<AnyStream> fill_stream_;
  std::size_t max_bytes_;
  int decommits_running_ = 0;  // Threads that are giving memory back now.
  std::uint64_t decommits_done_ = 0;
};

}  // namespace vmm::detail
