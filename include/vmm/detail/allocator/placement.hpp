#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "vmm/allocator_options.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/region/chunk_size.hpp"

namespace vmm::detail {

/// Finds a place for one request that the heap had no quick fit for. In order: what streams have
/// passed by now, new memory, what another stream freed (behind its fence), new memory after the
/// cache has made room, and a pending block whose page stays in use.
class Placement {
 public:
  struct Request {
    std::size_t size = 0;      ///< A multiple of `buffer_alignment`.
    bool own_segment = false;  ///< It needs a segment of its own.
    StreamHandle stream = {};
    std::optional<std::uint64_t> stream_id = {};  ///< Empty if the block must be idle now.
    const AllocateOptions* options = nullptr;     ///< With these it needs a new segment.
    Target target = Target::device;
  };

  Placement(Registry& registry, Cache& cache, Tag& tag, Lock& lock, const Request& request)
      : registry_(registry),
        cache_(cache),
        tag_(tag),
        lock_(lock),
        request_(request),
        requester_{.stream = request.stream_id} {}

  /// Returns with the lock held and room in the registry, for the caller to add the buffer.
  [[gnu::noinline]] Block& run() {
    const TagPin pin{registry_, tag_};
    if (tag_.heap.pending_bytes() != 0 || tag_.cached_segments.front() != nullptr)
      cache_.poll(lock_);
    // Host memory is not given back under pressure, and such a request reuses none.
    if (options().offloaded_bytes != 0) cache_.trim_idle(tag_, lock_);
    try {
      return *cache_.retry_when_full(&tag_, lock_, [&] { return attempt(); });
    } catch (const OutOfMemory&) {
      if (request_.own_segment) throw;
      if (const auto fences = fences_of_fitting_memory()) cache_.wait_for(*fences, lock_);
      registry_.reserve_buffer();
      if (Block* block = reuse()) return *block;
      throw;
    }
  }

 private:
  using Kind = Segment::Kind;

  [[nodiscard]] std::size_t page() const noexcept { return registry_.device().granularity(); }

  [[nodiscard]] AllocateOptions options() const noexcept {
    return request_.options != nullptr ? *request_.options : AllocateOptions{};
  }

  /// For a fixed segment of `size` bytes, which are whole pages.
  [[nodiscard]] std::size_t chunk_size_of(std::size_t size) const {
    return options().chunk_size != 0 ? std::min(options().chunk_size, size)
                                     : chunk_size_for(registry_.device(), size);
  }

  [[nodiscard]] std::size_t fixed_segment_size() const {
    const std::size_t size = round_up(request_.size, page());
    return traits_of(registry_.device()).needs_equal_chunks ? round_up(size, chunk_size_of(size))
                                                            : size;
  }

  /// Large stream-ordered requests can take over a cached fixed segment as well.
  template <class Usable>
  [[nodiscard]] Block* find_cached_segment(Usable usable) const {
    if (request_.size < page() || request_.options != nullptr) return nullptr;
    return Cache::find_segment(tag_, fixed_segment_size(), usable);
  }

  Block* attempt() {
    while (true) {
      registry_.reserve_buffer();
      if (Block* block = reuse()) return block;
      try {
        if (request_.own_segment) return make_fixed_segment();
        grow_heap();
      } catch (const OutOfMemory&) {
        if (!wait_for_other_streams()) throw;
      }
    }
  }

  Block* reuse() {
    const auto usable = [&](Fence fence) { return requester_.can_use(fence); };
    if (Block* cached = find_cached_segment(usable)) return Cache::take_segment(*cached);
    if (request_.own_segment) return nullptr;
    if (Block* block = tag_.heap.take(request_.size, requester_.stream)) return block;
    Block* start = tag_.heap.find_run(request_.size, usable);
    return start != nullptr ? &tag_.heap.take_run(*start, request_.size) : nullptr;
  }

  /// The fences of some freed memory that would do, if there is any.
  [[nodiscard]] std::optional<FenceSet> fences_of_fitting_memory() const {
    const auto any = [](Fence) { return true; };
    const Block* block = find_cached_segment(any);
    if (block == nullptr) block = tag_.heap.find_run(request_.size, any);
    if (block == nullptr) return std::nullopt;
    FenceSet fences;
    for (std::size_t length = 0; length < request_.size; block = block->after) {
      if (!requester_.can_use(block->fence)) fences.add(block->fence);
      length += block->size;
    }
    return fences;
  }

  /// Makes the stream wait for such fences. Returns whether there is any such memory.
  bool wait_for_other_streams() {
    if (!request_.stream_id || request_.own_segment) return false;
    const std::optional<FenceSet> fences = fences_of_fitting_memory();
    if (!fences) return false;
    const Unlocked unlocked{lock_};
    for (const Fence fence : *fences) {
      cache_.fences().block(request_.stream, fence);
      requester_.awaited.add(fence);
    }
    return true;
  }

  Block* make_fixed_segment() {
    const std::size_t size = fixed_segment_size();
    const std::size_t chunk_size = chunk_size_of(size);
    const std::size_t offloaded = options().offloaded_bytes;
    const std::size_t device_end =
        offloaded != 0 ? round_down(excess(request_.size, offloaded), chunk_size) : size;
    // A refusal by the quota is clearer than one by the address space, so it comes first.
    if (request_.target == Target::device) {
      static_cast<void>(Charge{tag_.accounts.resident, device_end});
    }
    Segment& segment = registry_.add_segment(tag_, Kind::fixed, size, chunk_size, lock_);
    try {
      const bool must_clear = tag_.properties.shareable && !tag_.properties.uncleared;
      {
        const Unlocked unlocked{lock_};
        const AnyStream* filler = must_clear ? cache_.fill_stream() : nullptr;
        segment.region.commit({0, device_end}, request_.target);
        segment.region.commit({device_end, size}, Target::host);
        // An export shows every byte, so none may be left over from another user.
        if (filler != nullptr) {
          filler->fill(segment.data, std::byte{0}, segment.region.size());
          filler->synchronize();
        } else if (must_clear) {
          registry_.device().fill(segment.data, std::byte{0}, segment.region.size());
        }
      }
      registry_.reserve_buffer();
    } catch (...) {
      registry_.remove_segment(segment, lock_);  // If anything is mapped, this waits for the fill.
      throw;
    }
    return &segment.only_block;
  }

  /// Commits pages for `reuse` to find.
  void grow_heap() {
    // The driver's time goes by the page, and a pause spends more on one than on copying it. So a
    // large heap gets larger pages, unless a limit makes every page count.
    const Stats& counters = tag_.counters;
    const bool large = request_.stream_id
                           ? counters.live_bytes + request_.size >= 64 * page()
                           : counters.live_bytes >= 16 * page() && counters.live_buffers >= 16 &&
                                 request_.size < page();
    const bool coarse = large && tag_.accounts.resident->available() == unlimited;
    try {
      commit_pages(coarse ? 4 * page() : page());
    } catch (const OutOfMemory&) {
      if (!coarse) throw;
      commit_pages(page());
    }
  }

  void commit_pages(std::size_t page_size) {
    Block* pages = tag_.heap.take_hole(request_.size, page_size, requester_);
    if (pages == nullptr) {
      // Segments grow, so that a large heap is mostly one run of addresses.
      const std::size_t usual_size =
          std::clamp(4 * tag_.heap_addresses, 512 * page(), 32'768 * page());
      Segment& fresh = registry_.add_segment(
          tag_, Kind::heap, round_up(std::max(request_.size, usual_size), page_size), page_size,
          lock_);
      pages = tag_.heap.take_hole(request_.size, page_size, requester_);
      cache_.remove_if_empty(fresh, lock_);  // A better hole may have opened meanwhile.
    }
    Segment& segment = *pages->segment;
    try {
      const Range range = range_of(*pages);
      // Twice at most, since what is given back may be what the new pages were to join.
      if (growths_++ < 2) cache_.trim_before_growth(tag_, range.size(), request_.size, lock_);
      const Unlocked unlocked{lock_};
      segment.region.commit(range, request_.target);
    } catch (...) {
      tag_.heap.put_hole(*pages);
      cache_.remove_if_empty(segment, lock_);
      throw;
    }
    tag_.heap.put(*pages, {});
  }

  Registry& registry_;
  Cache& cache_;
  Tag& tag_;
  Lock& lock_;
  const Request request_;
  Requester requester_;
  int growths_ = 0;
};

}  // namespace vmm::detail
