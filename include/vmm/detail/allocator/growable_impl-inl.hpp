#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#include "vmm/detail/allocator/growable_impl.hpp"
#include "vmm/detail/base/inline.hpp"

namespace vmm::detail {

/// A growable buffer counts its committed pages as live. The registry is locked.
inline void update_live_bytes(Segment& segment) {
  Block& block = segment.only_block;
  if (block.state != Block::State::live) return;
  const std::size_t committed = segment.region.committed_bytes();
  segment.tag().counters.live_bytes += committed - std::exchange(block.requested, committed);
}

/// Goes page by page, so that a `resize` which overtakes it waits for one page at most. It makes
/// no room, and so must not overflow: that is for when no room can be made.
inline void commit_in_background(Registry& registry, Segment& segment) {
  while (true) {
    const std::lock_guard resizing{segment.resize_mutex};
    Lock lock = registry.lock();
    Tag& tag = segment.tag();
    Range& left = segment.to_commit_ahead;
    if (left.begin >= left.end || segment.only_block.state != Block::State::live || tag.quiesced ||
        tag.access() != Access::read_write) {
      return;
    }
    const std::size_t offset = std::exchange(left.begin, left.begin + segment.chunk_size);
    const TagPin pin{registry, tag};
    try {
      const Unlocked unlocked{lock};
      segment.region.commit({offset, offset + segment.chunk_size});
    } catch (const OutOfMemory&) {
      return;
    }
    update_live_bytes(segment);
  }
}

VMM_INLINE GrowableImpl::GrowableImpl(const std::shared_ptr<AllocatorImpl>& allocator,
                                      std::size_t capacity, std::string_view tag,
                                      const GrowableOptions& options)
    : allocator_(allocator.get()) {
  const std::size_t granularity = allocator->device().granularity();
  page_size_ = options.page_size != 0 ? options.page_size : granularity;
  check_aligned(checked_round_up(page_size_, 1, "page_size"), granularity, "page_size");
  capacity = checked_round_up(capacity, page_size_, "allocate_growable");

  Registry& registry = *allocator->registry_;
  Lock lock = registry.lock();
  Tag& owner = registry.tag(tag);
  registry.require_writable(owner, lock);
  if (capacity == 0) return;
  const TagPin pin{registry, owner};
  segment_ = &registry.add_segment(owner, Segment::Kind::growable, capacity, page_size_, lock);
  try {
    registry.reserve_buffer();
  } catch (...) {
    registry.remove_segment(*segment_, lock);
    throw;
  }
  registry.add_buffer(segment_->only_block, 0);
  buffer_ = BufferSource::wrap(allocator, {segment_->data, segment_->only_block.serial}, capacity);
}

VMM_INLINE RegionImpl& GrowableImpl::region() const {
  if (!buffer_) fail(Cause::invalid_state, "the growable buffer is empty");
  check_usable(allocator_->device());
  return segment_->region;
}

VMM_INLINE std::size_t GrowableImpl::committed_bytes() const {
  return buffer_ ? region().committed_bytes() : 0;
}

VMM_INLINE bool GrowableImpl::is_committed(std::size_t offset, std::size_t bytes) const {
  check_within(offset, bytes, capacity(), "is_committed");
  return bytes == 0 || region().is_committed({offset, offset + bytes});
}

VMM_INLINE void GrowableImpl::resize(std::size_t bytes, Wait wait) {
  check_within(0, bytes, capacity(), "resize");
  if (bytes > size()) {
    commit(size_, bytes - size_);
  } else if (bytes < size()) {
    const std::size_t end = round_up(bytes, page_size_);
    decommit(end, capacity() - end, wait);
  }
  size_ = bytes;
}

VMM_INLINE void GrowableImpl::commit(std::size_t offset, std::size_t bytes, Location location) {
  check_within(offset, bytes, capacity(), "commit");
  if (bytes == 0) return;
  for (Target target = location == Location::host ? Target::host : Target::device;;) {
    try {
      return commit_once({offset, offset + bytes}, target);
    } catch (const OutOfMemory& error) {
      const std::string_view tag = segment_->tag().name;
      if (allocator_->ask_for_room(tag, error)) continue;
      if (!allocator_->allow_overflow(tag, error, target)) throw;
    }
  }
}

VMM_INLINE void GrowableImpl::commit_once(Range range, Target target) {
  const bool committed_already = region().is_committed(range);
  Registry& registry = *allocator_->registry_;
  Lock lock = registry.lock();
  registry.require_writable(segment_->tag(), lock);
  if (committed_already) return;
  const TagPin pin{registry, segment_->tag()};
  allocator_->cache_->retry_when_full(&segment_->tag(), lock, [&] {
    const Unlocked unlocked{lock};
    segment_->region.commit(range, target);
  });
  update_live_bytes(*segment_);
}

VMM_INLINE void GrowableImpl::commit_ahead(std::size_t bytes) {
  bytes = std::min(bytes, capacity() - size());
  if (bytes == 0) return;
  Registry& registry = *allocator_->registry_;
  {
    const Lock lock = registry.lock();
    segment_->to_commit_ahead = {round_down(size_, page_size_), size_ + bytes};
  }
  allocator_->background_->post([&registry, weak = segment_->weak_from_this()] {
    if (const auto segment = weak.lock()) {
      registry.device().quietly([&] { commit_in_background(registry, *segment); });
    }
  });
}

// A capturing thread is refused later, and only if there is something to wait for.
VMM_INLINE CaptureExclusions GrowableImpl::exclude_captures(Wait wait) const {
  if (wait == Wait::none || captures_of(allocator_->device()).is_this_thread_capturing()) return {};
  return allocator_->exclude_captures(segment_->tag().name);
}

VMM_INLINE void GrowableImpl::decommit(std::size_t offset, std::size_t bytes, Wait wait) {
  check_within(offset, bytes, capacity(), "decommit");
  if (bytes == 0) return;
  const Range range = region().whole_chunks(offset, bytes, "decommit");
  const CaptureExclusions no_captures = exclude_captures(wait);
  Registry& registry = *allocator_->registry_;
  Lock lock = registry.lock();
  Tag& tag = segment_->tag();
  registry.wait_until_open(tag, lock);
  const TagPin pin{registry, tag};
  segment_->to_commit_ahead = {};
  std::vector<Range> committed;
  {
    const Unlocked unlocked{lock};
    const std::lock_guard resizing{segment_->resize_mutex};
    committed = region().committed(range);
    if (committed.empty()) return;
    if (wait == Wait::device && tag.physical_bytes() != 0) region().access().synchronize();
    region().decommit(range);
  }
  if (tag.extension) {
    for (const Range gone : committed) tag.extension->on_decommitted(segment_->data, gone);
  }
  update_live_bytes(*segment_);
}

VMM_INLINE void GrowableImpl::alias(std::size_t offset, const GrowableImpl& source,
                                    std::size_t source_offset, std::size_t bytes, Wait wait) {
  const RegionImpl& from = source.region();
  RegionImpl& to = region();
  Tag& tag = segment_->tag();
  if (&source.segment_->tag() != &tag) {
    fail(Cause::invalid_argument, "alias: both buffers must be in one tag of one allocator");
  }
  const CaptureExclusions no_captures = exclude_captures(wait);
  Registry& registry = *allocator_->registry_;
  Lock lock = registry.lock();
  registry.require_writable(tag, lock);
  const TagPin pin{registry, tag};
  tag.has_aliases = true;
  {
    const Unlocked unlocked{lock};
    to.alias(offset, from, source_offset, bytes, wait);
  }
  update_live_bytes(*segment_);
}

}  // namespace vmm::detail
