#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/base/range.hpp"

namespace vmm::detail {

/// Works out which bytes of a quiesced tag a pause keeps, and plans the tag's backups for them.
class BackupPlan {
 public:
  struct SharedChunk {
    Backup* backup;
    std::byte* data = nullptr;  ///< One of its addresses that still has the contents, if any has.
    RangeMap<bool> kept = {};   ///< What any alias keeps.
    bool is_left_on_host = false;
  };

  /// `unused` is by address. `views` are all of the tag's segments, unless it has no aliases and
  /// the others have been planned since it was paused.
  BackupPlan(const ArenaTag& tag, const std::vector<LockedTag::SegmentView>& views,
             Contents contents, const RangeMap<bool>& unused)
      : tag_(tag), contents_(contents) {
    tag.backups().remove_decommitted_chunks();
    has_aliases_ = tag.backups().has_shared_chunks() || tag.memory.has_aliases();
    for (const LockedTag::SegmentView& view : views) {
      SegmentBackup& segment = tag.backups().of_segment(*view.region);
      // A rollback that failed can have left chunks unmapped, and reading those would fault.
      segment.region.restore({segment.released_end, segment.region.size()});
      std::vector<Range> kept = kept_ranges(view, segment.files, unused);
      segment.keeps_nothing = kept.empty();
      segment.is_growable = view.is_growable;
      leave_on_host(segment, kept);
      const bool notes_unkept = is_filled(contents) && !has_aliases_;
      segment.unkept =
          notes_unkept ? subtract({segment.region.whole()}, kept) : std::vector<Range>{};
      if (has_aliases_ && view.is_growable) kept = without_shared_chunks(segment, kept);
      if (!segment.files.frames().empty()) kept = without_file_frames(segment, kept);
      plan(segment.backup, kept, segment.released_end, segment.left_on_host);
      segments_.push_back(&segment);
    }
    for (const SharedChunk& chunk : shared_chunks_) {
      const bool is_on_device = chunk.data != nullptr && !chunk.is_left_on_host;
      plan(*chunk.backup, ranges_of(chunk.kept), is_on_device ? 0 : unlimited, {});
    }
  }

  /// Small buffers first, since every layer of a model tends to need some, then as allocated.
  [[nodiscard]] const std::vector<SegmentBackup*>& segments() const noexcept { return segments_; }
  [[nodiscard]] const std::vector<SharedChunk>& shared_chunks() const noexcept {
    return shared_chunks_;
  }
  [[nodiscard]] std::size_t kept_bytes() const noexcept { return kept_bytes_; }
  [[nodiscard]] bool has_aliases() const noexcept { return has_aliases_; }

 private:
  static std::vector<Range> ranges_of(const RangeMap<bool>& map) {
    std::vector<Range> ranges;
    map.for_each({0, unlimited}, [&](Range range, bool is_set) {
      if (is_set) append(ranges, range);
    });
    return ranges;
  }

  /// What the tag's `Contents` and the marks keep of a segment.
  [[nodiscard]] std::vector<Range> wanted_ranges(const RegionImpl& region,
                                                 const FileBackup& files) const {
    const std::size_t base = address_of(region.data());
    const bool keeps_unmarked = is_kept(contents_);
    std::vector<Range> wanted;
    tag_.memory.for_each_buffer(region, [&](const LockedTag::BufferView& buffer) {
      if (const RangeMap<Mark>* marks = tag_.state->marks_of(base + buffer.offset)) {
        marks->for_each({0, buffer.size}, [&](Range part, Mark mark) {
          if (mark == Mark::keep || (mark == Mark::inherit && keeps_unmarked)) {
            append(wanted, {buffer.offset + part.begin, buffer.offset + part.end});
          }
        });
      } else if (keeps_unmarked) {
        // With their padding, small buffers that are neighbours make one copy. But padding alone
        // is not worth one.
        const Range padded{buffer.offset, buffer.offset + buffer.padded_size};
        const bool is_tied = !files.frames().empty() && !files.frames_in(padded).empty();
        append(wanted, is_tied ? Range{buffer.offset, buffer.offset + buffer.size} : padded);
      }
    });
    return wanted;
  }

  /// The same, less what is not committed or is unused.
  [[nodiscard]] std::vector<Range> kept_ranges(const LockedTag::SegmentView& segment,
                                               const FileBackup& files,
                                               const RangeMap<bool>& unused) const {
    const std::size_t base = address_of(segment.region->data());
    std::vector<Range> kept;
    const auto keep_if_used = [&](Range range) {
      unused.for_each({base + range.begin, base + range.end}, [&](Range part, bool is_unused) {
        if (!is_unused) append(kept, {part.begin - base, part.end - base});
      });
    };
    for (const Range range : wanted_ranges(*segment.region, files)) {
      if (!segment.is_growable) {
        keep_if_used(range);
        continue;
      }
      for (const Range part : segment.region->committed(range)) keep_if_used(overlap(range, part));
    }
    return kept;
  }

  /// Chooses the offloaded chunks that hold something to keep. Where the other bytes have to be
  /// filled it chooses none, so they are saved and get new memory like any other chunk.
  void leave_on_host(SegmentBackup& segment, const std::vector<Range>& kept) const {
    const Range rest{segment.released_end, segment.region.size()};
    std::vector<Range> left = subtract(segment.left_on_host, {rest});
    if (tag_.memory.offloaded_bytes() != 0 && !is_filled(contents_)) {
      for (const RegionImpl::Chunk& chunk : segment.region.committed_chunks(rest)) {
        if (chunk.is_offloaded && touches(kept, chunk.range)) append(left, chunk.range);
      }
    }
    segment.left_on_host = std::move(left);
  }

  /// Moves what lies in shared chunks from `kept` to `shared_chunks_`, and returns the rest.
  std::vector<Range> without_shared_chunks(const SegmentBackup& segment,
                                           const std::vector<Range>& kept) {
    RangeMap<bool> rest;
    for (const Range range : kept) rest.assign(range, true);
    for (const RegionImpl::Chunk& chunk : segment.region.committed_chunks(segment.region.whole())) {
      if (!chunk.is_aliased && tag_.backups().find_shared_chunk(chunk.id) == nullptr) continue;
      Backup* backup = &tag_.backups().of_shared_chunk(chunk.id);
      const auto [entry, is_new] = shared_index_.emplace(address_of(backup), shared_chunks_.size());
      if (is_new) shared_chunks_.push_back({backup});
      SharedChunk& shared = shared_chunks_[entry->second];

      const std::size_t origin = chunk.range.begin;
      if (origin >= segment.released_end) shared.data = segment.region.data() + origin;
      if (touches(segment.left_on_host, chunk.range)) shared.is_left_on_host = true;
      rest.for_each(chunk.range, [&](Range part, bool is_set) {
        if (is_set) shared.kept.assign({part.begin - origin, part.end - origin}, true);
      });
      rest.assign(chunk.range, false);
    }
    return ranges_of(rest);
  }

  /// A frame is loaded whole, so one that is not kept whole is untied, unless it is current.
  /// So is one that stays in host memory.
  std::vector<Range> without_file_frames(SegmentBackup& segment, const std::vector<Range>& kept) {
    const Range whole = segment.region.whole();
    if (!segment.files.is_current()) {
      const std::vector<Range> unkept =
          subtract(segment.files.ranges_in(whole), subtract(kept, segment.left_on_host));
      auto next = unkept.begin();
      segment.untie_if([&](const FileFrame& frame) {
        while (next != unkept.end() && next->end <= frame.offset) ++next;
        return next != unkept.end() && next->begin < frame.range().end;
      });
    }
    const std::vector<Range> tied = segment.files.ranges_in(whole);
    for (const Range range : tied) kept_bytes_ += range.size();
    return subtract(kept, tied);
  }

  /// The device has lost what lies before `released_end`, so that stays as it was saved.
  void plan(Backup& backup, const std::vector<Range>& kept, std::size_t released_end,
            const std::vector<Range>& left_on_host) {
    std::vector<Range> on_device;
    for (const Range range : kept) {
      kept_bytes_ += range.size();
      append(on_device, overlap(range, {released_end, unlimited}));
    }
    if (!tag_.state->is_paused()) backup.apply_options(*tag_.options);
    backup.plan(subtract(on_device, left_on_host));
  }

  const ArenaTag& tag_;
  const Contents contents_;
  std::vector<SegmentBackup*> segments_;
  std::vector<SharedChunk> shared_chunks_;
  std::map<std::size_t, std::size_t> shared_index_;  // By the address of the backup.
  std::size_t kept_bytes_ = 0;
  bool has_aliases_ = false;
};

}  // namespace vmm::detail
