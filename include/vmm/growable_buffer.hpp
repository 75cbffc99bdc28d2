#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/core.hpp"
#include "vmm/region.hpp"

namespace vmm {

template <Backend B>
class VmmAllocator;

/// Owns a large range of addresses whose pages come and go, with no move and no copy. An arena
/// pauses it with its tag, and backs up the committed pages only.
///
/// Each call does all its work or none. `resize` and `commit_ahead` are for one thread at a time;
/// the other calls are thread-safe.
template <Backend B>
class GrowableBuffer {
 public:
  /// Holds nothing.
  GrowableBuffer() = default;

  [[nodiscard]] void* data() const noexcept { return addresses_.data(); }
  /// As set by `resize`.
  [[nodiscard]] std::size_t size() const noexcept { return addresses_ ? size_ : 0; }
  [[nodiscard]] std::size_t capacity() const noexcept { return addresses_.size(); }
  [[nodiscard]] std::size_t page_size() const noexcept { return addresses_ ? span_->page : 0; }
  [[nodiscard]] std::size_t committed_bytes() const {
    return addresses_ ? chunks().committed_bytes() : 0;
  }

  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const {
    detail::check_within(offset, bytes, capacity(), "is_committed");
    return bytes == 0 || chunks().is_committed({offset, offset + bytes});
  }

  /// Growing commits the new bytes. Shrinking gives back every page after the new end.
  void resize(std::size_t bytes, Wait wait = Wait::device) {
    detail::check_within(0, bytes, capacity(), "resize");
    if (bytes > size()) {
      commit(size_, bytes - size_);
    } else if (bytes < size()) {
      const std::size_t end = detail::round_up(bytes, page_size());
      decommit(end, capacity() - end, wait);
    }
    size_ = bytes;
  }

  /// Commits every page that the bytes touch. Pages that are committed cost no driver call.
  void commit(std::size_t offset, std::size_t bytes) {
    detail::check_within(offset, bytes, capacity(), "commit");
    if (bytes == 0) return;
    const detail::Range range{offset, offset + bytes};
    const bool present = chunks().is_committed(range);
    detail::Lock lock = books().lock();
    books().admit(span_->tag, lock);
    if (present) return;
    const detail::Visit<B> visit{books(), span_->tag};
    core_->cache().under_pressure(&span_->tag, lock, [&] {
      const detail::Unlocked unlocked{lock};
      span_->chunks.commit(range);
    });
    recount(*span_);
  }

  /// Starts committing the `bytes` after `size()` on a background thread, and returns at once. It
  /// stops quietly if memory runs out or the tag is paused; `resize` then commits for itself.
  void commit_ahead(std::size_t bytes) {
    bytes = std::min(bytes, capacity() - size());
    if (bytes == 0) return;
    {
      const detail::Lock lock = books().lock();
      span_->ahead = {detail::round_down(size_, page_size()), size_ + bytes};
    }
    core_->background().post([&all = books(), weak = span_->weak_from_this()] {
      if (const auto span = weak.lock()) all.device().quietly([&] { run_ahead(all, *span); });
    });
  }

  /// Gives back whole pages; a range that cuts one is an error. It works while paused too.
  void decommit(std::size_t offset, std::size_t bytes, Wait wait = Wait::device) {
    detail::check_within(offset, bytes, capacity(), "decommit");
    if (bytes == 0) return;
    const detail::Range range = detail::whole_chunks(chunks(), offset, bytes, "decommit");
    detail::Lock lock = books().lock();
    detail::Tag<B>& tag = span_->tag;
    books().await(tag, lock);
    const detail::Visit<B> visit{books(), tag};
    span_->ahead = {};
    std::vector<detail::Range> present;
    {
      const detail::Unlocked unlocked{lock};
      const std::lock_guard resizing{span_->resizing};
      present = chunks().committed(range);
      if (present.empty()) return;
      if (wait == Wait::device && tag.resident_bytes() != 0) chunks().rights().settle();
      chunks().decommit(range);
    }
    if (span_->backup && (tag.paused || tag.frozen)) {
      for (const detail::Range gone : present) span_->backup->forget(gone);
    }
    recount(*span_);
  }

  /// Points whole pages at the memory behind committed pages of `source`, which must have the same
  /// tag and page size, and may be this buffer. A page that points there already costs no driver
  /// call. Memory is charged once, lives while any page points at it, and stays shared after a
  /// pause.
  void alias(std::size_t offset, const GrowableBuffer& source, std::size_t source_offset,
             std::size_t bytes, Wait wait = Wait::device) {
    detail::ChunkTable<B>& from = source.chunks();
    detail::ChunkTable<B>& to = chunks();
    if (&source.span_->tag != &span_->tag) {
      detail::fail(
          Cause::invalid_argument,
          "alias: both buffers must be in one tag of one allocator, to be paused together");
    }
    detail::Lock lock = books().lock();
    books().admit(span_->tag, lock);
    const detail::Visit<B> visit{books(), span_->tag};
    {
      const detail::Unlocked unlocked{lock};
      detail::alias_chunks(to, offset, from, source_offset, bytes, wait);
    }
    recount(*span_);
  }

  /// Hands over all the addresses as a plain buffer, for one to free it on a stream.
  [[nodiscard]] Buffer into_buffer() && noexcept { return std::move(addresses_); }

 private:
  friend class VmmAllocator<B>;

  GrowableBuffer(Buffer addresses, detail::Core<B>& core, detail::Span<B>& span) noexcept
      : addresses_(std::move(addresses)), core_(&core), span_(&span) {}

  [[nodiscard]] detail::Books<B>& books() const noexcept { return core_->books(); }

  [[nodiscard]] detail::ChunkTable<B>& chunks() const {
    if (!addresses_) detail::fail(Cause::invalid_state, "the growable buffer is empty");
    static_cast<void>(core_->device().context());
    return span_->chunks;
  }

  /// The books are locked.
  static void recount(detail::Span<B>& span) {
    if (span.single.state != detail::Block::State::live) return;
    const std::size_t committed = span.chunks.committed_bytes();
    span.tag.counters.live_bytes += committed - std::exchange(span.single.requested, committed);
  }

  /// Page by page, so that a `resize` which overtakes it waits for one page at most.
  static void run_ahead(detail::Books<B>& books, detail::Span<B>& span) {
    while (true) {
      const std::lock_guard resizing{span.resizing};
      detail::Lock lock = books.lock();
      detail::Tag<B>& tag = span.tag;
      if (span.ahead.begin >= span.ahead.end || span.single.state != detail::Block::State::live ||
          tag.sealed || tag.paused || tag.frozen) {
        return;
      }
      const std::size_t offset = std::exchange(span.ahead.begin, span.ahead.begin + span.page);
      const detail::Visit<B> visit{books, tag};
      try {
        const detail::Unlocked unlocked{lock};
        span.chunks.commit({offset, offset + span.page});
      } catch (const OutOfMemory&) {
        return;
      }
      recount(span);
    }
  }

  Buffer addresses_;  // Keeps the two below alive.
  detail::Core<B>* core_ = nullptr;
  detail::Span<B>* span_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace vmm
