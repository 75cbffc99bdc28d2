#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/backup/backup_reader.hpp"

namespace vmm::detail {

/// Gives the CPU what is saved of some bytes of one buffer. It keeps the buffer's tag quiesced.
class SavedBuffer {
 public:
  SavedBuffer(ArenaState& arena, const void* data, std::size_t size, const char* operation)
      : arena_(arena),
        lock_(arena.allocator(), arena.allocator()->locate(data, size, operation).tag) {
    lock_.quiesce();
    const BufferLocation buffer = arena.allocator()->locate(data, size, operation);
    if (lock_.tags().empty() || lock_.tags().front().name() != buffer.tag) {
      fail(Cause::invalid_argument, operation + std::string(": the buffer was freed or moved"));
    }
    state_ = arena.tag(lock_.tags().front()).state;
    region_ = buffer.segment;
    const std::size_t begin = address_of(data) - address_of(region_->data());
    range_ = {begin, begin + size};
  }

  void read(std::byte* to) const {
    const SegmentBackup* segment = state_->backups().find_segment(region_->data());
    const bool is_paused = state_->is_paused() && segment != nullptr;
    const Range gone = overlap(range_, {0, is_paused ? segment->released_end : unlimited});
    std::vector<Range> rest{gone};
    if (segment != nullptr && segment->files.is_current() && !gone.empty()) {
      for (const FileFrame& frame : segment->files.frames_in(gone)) {
        read_file_frame(frame, arena_.backup_context().key(), range_, to);
      }
      rest = subtract(rest, segment->files.ranges_in(gone));
    }
    if (is_paused) {
      for (const Range range : segment->left_on_host) read_left_on_host(overlap(range, gone), to);
      rest = subtract(rest, segment->left_on_host);
    }
    rest.push_back({gone.end, range_.end});
    const auto read_part = [&](BackupBlock* block, Range range, std::size_t offset) {
      std::byte* target = to + (offset - range_.begin);
      if (has(block, range, ArenaImpl::Saved::current)) return read_block(*block, range, target);
      read_from_device(segment, {offset, offset + range.size()}, target);
    };
    for (const Range range : rest) state_->backups().for_each_block(*region_, range, read_part);
  }

  /// Empty unless the bytes lie plain and in one run in host memory.
  [[nodiscard]] std::span<const std::byte> view(ArenaImpl::Saved saved) const {
    const std::byte* start = nullptr;
    bool contiguous = true;
    const auto follow = [&](BackupBlock* block, Range range, std::size_t offset) {
      const std::byte* part =
          has(block, range, saved) ? find_in_host_memory(*block, range) : nullptr;
      if (offset == range_.begin) start = part;
      contiguous = contiguous && part != nullptr &&
                   address_of(part) == address_of(start) + (offset - range_.begin);
    };
    state_->backups().for_each_block(*region_, range_, follow);
    if (!contiguous) return {};
    if (saved == ArenaImpl::Saved::current_or_retained || !state_->is_paused()) {
      state_->mark_viewed();
    } else {
      state_->mark_viewed_while_paused();
    }
    return {start, range_.size()};
  }

 private:
  static bool has(BackupBlock* block, Range range, ArenaImpl::Saved saved) noexcept {
    return block != nullptr && holds_all(*block, range) &&
           (saved == ArenaImpl::Saved::current ? block->is_current() : block->is_saved());
  }

  /// Through the device, which needs it mapped for that long. `to` is for the start of `range_`.
  void read_left_on_host(Range range, std::byte* to) const {
    if (range.empty()) return;
    if (!subtract({range}, region_->offloaded(range)).empty()) fail_not_kept();  // Decommitted.
    const bool was_clean = !state_->needs_clean_up();
    state_->mark_needs_clean_up();  // In case this fails, with the copy still running.
    region_->restore(range);
    arena_.device().copy(to + (range.begin - range_.begin), region_->data() + range.begin,
                         range.size());
    region_->unmap(range);
    if (was_clean) state_->mark_cleaned_up();
  }

  [[noreturn]] void fail_not_kept() const {
    fail(Cause::invalid_state,
         "read_backup: " + quoted_tag(lock_.tags().front().name()) +
             (state_->is_paused() ? " did not keep all of those bytes" : " is not paused"));
  }

  /// For what a release has left there. Throws for anything else.
  void read_from_device(const SegmentBackup* segment, Range range, std::byte* to) const {
    if (!state_->is_paused() || segment == nullptr || range.begin < segment->released_end ||
        !region_->is_committed(range)) {
      fail_not_kept();
    }
    region_->restore(range);  // A rollback that failed can have left it unmapped.
    arena_.device().copy(to, region_->data() + range.begin, range.size());
  }

  ArenaState& arena_;
  TagLock lock_;
  TagState* state_ = nullptr;
  RegionImpl* region_ = nullptr;
  Range range_;
};

}  // namespace vmm::detail
