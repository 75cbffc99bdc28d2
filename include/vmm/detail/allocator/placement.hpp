#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "vmm/detail/allocator/books.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/chunk_size.hpp"

namespace vmm::detail {

/// Reserves and enters a span, with nothing committed. The caller is visiting the tag.
template <Backend B>
Span<B>& add_span(Books<B>& books, Tag<B>& tag, typename Span<B>::Kind kind, std::size_t size,
                  std::size_t chunk_size, Lock& lock) {
  const Rights<B> rights = tag.rights;
  const MemoryProperties properties = tag.properties;
  std::shared_ptr<Span<B>> span;
  {
    const Unlocked unlocked{lock};
    span =
        std::make_shared<Span<B>>(tag, kind, books.device(), size, chunk_size, properties, rights);
  }
  if (kind == Span<B>::Kind::heap) tag.heap.add(*span, span->chunks.size());
  try {
    books.add_span(span);
  } catch (...) {
    if (kind == Span<B>::Kind::heap) tag.heap.remove_if_empty(*span);
    throw;
  }
  if (kind == Span<B>::Kind::heap) tag.heap_addresses += span->chunks.size();
  return *span;
}

/// Finds a place for one request that the heap had no quick fit for. In order: what streams have
/// passed by now, new memory, what another stream freed (behind its fence), new memory after the
/// cache has made room, and a pending block whose page stays in use.
template <Backend B>
class Placement {
 public:
  struct Request {
    std::size_t size = 0;  ///< A multiple of `block_alignment`.
    bool alone = false;    ///< It needs a reservation of its own.
    typename B::Stream stream = {};
    std::optional<std::uint64_t> stream_id = {};  ///< Empty if the block must be idle now.
  };

  Placement(Books<B>& books, Cache<B>& cache, Tag<B>& tag, Lock& lock, const Request& request)
      : books_(books),
        cache_(cache),
        tag_(tag),
        lock_(lock),
        request_(request),
        taker_{.stream = request.stream_id} {}

  /// Returns with the lock held and room in the books, for the caller to open the block.
  Block& run() {
    const Visit<B> visit{books_, tag_};
    if (tag_.heap.pending_bytes() != 0 || tag_.retiring_bytes != 0) cache_.refresh(lock_);
    try {
      return *cache_.under_pressure(&tag_, lock_, [&] { return attempt(); });
    } catch (const OutOfMemory&) {
      if (request_.alone) throw;
      if (const auto fences = fences_in_the_way()) cache_.await(*fences, lock_);
      books_.prepare_to_open();
      if (Block* block = reuse()) return *block;
      throw;
    }
  }

 private:
  using Kind = typename Span<B>::Kind;

  [[nodiscard]] std::size_t page() const noexcept { return books_.device().granularity(); }

  [[nodiscard]] std::size_t single_size() const {
    const std::size_t size = round_up(request_.size, page());
    return B::needs_equal_chunks ? round_up(size, chunk_size_for(books_.device(), size)) : size;
  }

  /// Large stream-ordered requests can take over a freed single buffer as well.
  template <class Usable>
  [[nodiscard]] Block* find_single(Usable usable) const {
    return request_.size < page() ? nullptr : Cache<B>::find_single(tag_, single_size(), usable);
  }

  Block* attempt() {
    while (true) {
      books_.prepare_to_open();
      if (Block* block = reuse()) return block;
      try {
        if (Block* block = request_.alone ? make_single() : grow_heap()) return block;
      } catch (const OutOfMemory&) {
        if (!await_other_streams()) throw;
      }
    }
  }

  Block* reuse() {
    const auto usable = [&](Fence fence) { return taker_.can_use(fence); };
    if (Block* single = find_single(usable)) return Cache<B>::unshelve(*single);
    if (request_.alone) return nullptr;
    if (Block* block = tag_.heap.take(request_.size, taker_.stream)) return block;
    Block* start = tag_.heap.find_run(request_.size, usable);
    return start != nullptr ? &tag_.heap.take_run(*start, request_.size) : nullptr;
  }

  /// The fences of some freed memory that would do, if there is any.
  [[nodiscard]] std::optional<FenceSet> fences_in_the_way() const {
    const auto any = [](Fence) { return true; };
    const Block* block = find_single(any);
    if (block == nullptr) block = tag_.heap.find_run(request_.size, any);
    if (block == nullptr) return std::nullopt;
    FenceSet fences;
    for (std::size_t length = 0; length < request_.size; block = block->after) {
      if (!taker_.can_use(block->fence)) fences.add(block->fence);
      length += block->size;
    }
    return fences;
  }

  /// Makes the stream wait for such fences. Returns whether there is any such memory.
  bool await_other_streams() {
    if (!request_.stream_id || request_.alone) return false;
    const std::optional<FenceSet> fences = fences_in_the_way();
    if (!fences) return false;
    const Unlocked unlocked{lock_};
    for (const Fence fence : *fences) {
      cache_.timelines().block(request_.stream, fence);
      taker_.awaited.add(fence);
    }
    return true;
  }

  Block* make_single() {
    const std::size_t size = single_size();
    // A refusal by the quota is clearer than one by the address space, so it comes first.
    static_cast<void>(Charge{tag_.funding.resident, size});
    Span<B>& span =
        add_span(books_, tag_, Kind::fixed, size, chunk_size_for(books_.device(), size), lock_);
    try {
      const bool shareable = tag_.properties.shareable;
      {
        const Unlocked unlocked{lock_};
        span.chunks.commit(span.chunks.whole());
        // An export shows every byte, so none may be left over from another user.
        if (shareable) books_.device().fill(span.data, std::byte{0}, span.chunks.size());
      }
      books_.prepare_to_open();
    } catch (...) {
      books_.remove_span(span, lock_);  // If anything is mapped, this waits for the fill.
      throw;
    }
    return &span.single;
  }

  /// Commits pages for `reuse` to find.
  Block* grow_heap() {
    // The driver's time goes by the page, and a pause spends more on one than on copying it. So a
    // large heap gets larger pages, unless a limit makes every page count.
    const Stats& counters = tag_.counters;
    const bool large = request_.stream_id
                           ? counters.live_bytes + request_.size >= 64 * page()
                           : counters.live_bytes >= 16 * page() && counters.live_buffers >= 16 &&
                                 request_.size < page();
    const bool coarse = large && tag_.funding.resident->available() == unlimited;
    try {
      commit_pages(coarse ? 4 * page() : page());
    } catch (const OutOfMemory&) {
      if (!coarse) throw;
      commit_pages(page());
    }
    return nullptr;
  }

  void commit_pages(std::size_t page_size) {
    Block* pages = tag_.heap.claim_hole(request_.size, page_size, taker_);
    if (pages == nullptr) {
      // Segments grow, so that a large heap is mostly one run of addresses.
      const std::size_t roomy = std::clamp(4 * tag_.heap_addresses, 512 * page(), 32'768 * page());
      Span<B>& fresh =
          add_span(books_, tag_, Kind::heap, round_up(std::max(request_.size, roomy), page_size),
                   page_size, lock_);
      pages = tag_.heap.claim_hole(request_.size, page_size, taker_);
      cache_.remove_if_empty(fresh, lock_);  // A better hole may have opened meanwhile.
    }
    Span<B>& span = span_of<B>(*pages);
    try {
      const Range range = pages->range();
      // Twice at most, since what is given back may be what the new pages were to join.
      if (growths_++ < 2) cache_.offset_growth(tag_, range.size(), request_.size, lock_);
      const Unlocked unlocked{lock_};
      span.chunks.commit(range);
    } catch (...) {
      tag_.heap.put_hole(*pages);
      cache_.remove_if_empty(span, lock_);
      throw;
    }
    tag_.heap.put(*pages, {});
  }

  Books<B>& books_;
  Cache<B>& cache_;
  Tag<B>& tag_;
  Lock& lock_;
  const Request request_;
  Taker taker_;
  int growths_ = 0;
};

}  // namespace vmm::detail
