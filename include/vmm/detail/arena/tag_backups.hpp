#pragma once

#include <cstddef>
#include <iterator>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/file_backup.hpp"
#include "vmm/detail/region/region_impl.hpp"

namespace vmm::detail {

/// A segment's backups, and how much of the segment has given up its memory.
struct SegmentBackup {
  SegmentBackup(RegionImpl& of, std::shared_ptr<BackupContext> context, BackupUsage& usage) noexcept
      : region(of), backup(std::move(context), usage) {}

  /// Gives back the memory of the chunks before `end`, whose contents are saved or not wanted.
  /// Those in `left_on_host` are only unmapped.
  void release_until(std::size_t end, ReusableChunks* reusable = nullptr) {
    region.unmap({0, end});
    region.evict({0, end}, left_on_host, reusable);
    if (end > released_end) released_end = end;
  }

  /// The offset from which the device has whole windows.
  [[nodiscard]] std::size_t first_whole_window() const noexcept {
    return round_up(released_end, backup.window_size());
  }

  /// Unties the file frames that `test` accepts, so that the next plan has them saved instead. It
  /// sees them in order, and only in the windows that the device has whole.
  template <class Test>
  void untie_if(Test test) noexcept {
    const std::size_t first = first_whole_window();
    if (files.untie_if([&](const FileFrame& f) { return f.offset >= first && test(f); })) {
      backup.mark_outdated(first);
    }
  }

  RegionImpl& region;
  Backup backup;
  FileBackup files;  ///< What this has, `backup` leaves out.
  /// Before this offset the device has lost the contents. It is 0 while resident, and the region's
  /// size after a pause. It lies in between after a release, while a swap makes room, or after a
  /// failed rollback.
  std::size_t released_end = 0;
  /// The offloaded chunks that keep their memory through the pause, and so need no backup.
  std::vector<Range> left_on_host;
  /// What a resume has to fill even if it kept its memory, for `Contents::zero` and `poison`.
  std::vector<Range> unkept;
  bool keeps_nothing = false;  ///< By the last plan.
  bool is_growable = false;    ///< Set by the first plan.
};

/// The backups of one tag. Each segment has one. So has each *shared* chunk, one that has been
/// aliased, which the segments' backups leave out: it is saved once, and its backup lasts until the
/// last alias goes.
class TagBackups {
 public:
  explicit TagBackups(std::shared_ptr<BackupContext> context) : context_(std::move(context)) {}

  [[nodiscard]] const BackupUsage& usage() const noexcept { return usage_; }
  [[nodiscard]] const std::shared_ptr<RescueUsage>& rescue_usage() const noexcept {
    return rescue_usage_;
  }

  // These two add it if it is new.
  SegmentBackup& of_segment(RegionImpl& region) {
    return segments_.try_emplace(region.data(), region, context_, usage_).first->second;
  }
  Backup& of_shared_chunk(const ChunkId& chunk) {
    return shared_chunks_.try_emplace(chunk, context_, usage_).first->second;
  }

  /// Null if it has never been planned or loaded.
  [[nodiscard]] SegmentBackup* find_segment(const std::byte* segment) noexcept {
    const auto found = segments_.find(segment);
    return found != segments_.end() ? &found->second : nullptr;
  }

  void tie(RegionImpl& region, const std::vector<FileFrame>& frames) {
    has_had_files_ = true;
    of_segment(region).files.tie(frames);
  }
  [[nodiscard]] bool has_had_files() const noexcept { return has_had_files_; }

  [[nodiscard]] bool has_shared_chunks() const noexcept { return !shared_chunks_.empty(); }
  [[nodiscard]] Backup* find_shared_chunk(const ChunkId& chunk) noexcept {
    const auto found = shared_chunks_.find(chunk);
    return found != shared_chunks_.end() ? &found->second : nullptr;
  }

  template <class Visit>
  void for_each_segment(Visit visit) {
    for (auto& entry : segments_) visit(entry.second);
  }
  template <class Visit>
  void for_each_backup(Visit visit) {
    for (auto& entry : segments_) visit(entry.second.backup);
    for (auto& entry : shared_chunks_) visit(entry.second);
  }

  [[nodiscard]] bool are_current() noexcept {
    bool current = true;
    for_each_backup([&](const Backup& backup) { current = current && backup.is_current(); });
    for_each_segment([&](const SegmentBackup& s) { current = current && s.files.is_current(); });
    return current;
  }

  /// Whether the device has lost any of the contents.
  [[nodiscard]] bool any_released() noexcept {
    bool any = false;
    for_each_segment([&](const SegmentBackup& segment) { any = any || segment.released_end != 0; });
    return any;
  }

  /// Calls `visit(block, range in it, offset in the segment)` for the parts of `range`, in order.
  /// The block is null where there is none.
  template <class Visit>
  void for_each_block(const RegionImpl& region, Range range, Visit visit) {
    const auto visit_backup = [&](Backup* backup, std::size_t origin, Range part) {
      split_at(context_->window_size(), {part.begin - origin, part.end - origin}, [&](Range in) {
        visit(backup != nullptr ? backup->block_at(in.begin) : nullptr, in, origin + in.begin);
      });
    };
    SegmentBackup* segment = find_segment(region.data());
    Backup* own = segment != nullptr ? &segment->backup : nullptr;
    if (has_shared_chunks()) {
      for (const RegionImpl::Chunk& chunk : region.committed_chunks(range)) {
        Backup* shared = find_shared_chunk(chunk.id);
        if (shared == nullptr) continue;
        const Range part = overlap(chunk.range, range);
        visit_backup(own, 0, {range.begin, part.begin});
        visit_backup(shared, chunk.range.begin, part);
        range.begin = part.end;
      }
    }
    visit_backup(own, 0, range);
  }

  // A call that may have got extents ends with one of these.
  void keep_provisional() noexcept {
    for_each_backup([](Backup& backup) { backup.keep_provisional(); });
  }
  void drop_provisional() noexcept {
    for_each_backup([](Backup& backup) { backup.drop_provisional(); });
  }

  /// Files stay tied.
  void discard(Backup::Unpinning unpinning = Backup::Unpinning::at_once) noexcept {
    for_each_backup([&](Backup& backup) { backup.discard(unpinning); });
  }

  /// For a tag that was released in part with its contents kept, and has now discarded them.
  void drop_unkept_segments() noexcept {
    for_each_segment([](SegmentBackup& segment) {
      if (!segment.keeps_nothing) return;
      segment.backup.discard();
      segment.files.forget(segment.region.whole());
    });
  }

  /// For when the device's bytes can change again.
  void mark_outdated() noexcept {
    for_each_backup([](Backup& backup) { backup.mark_outdated(); });
    for_each_segment([](SegmentBackup& segment) { segment.files.mark_outdated(); });
  }

  void remove_segment(const std::byte* segment) noexcept { segments_.erase(segment); }
  void remove_decommitted_chunks() noexcept {
    for (auto entry = shared_chunks_.begin(); entry != shared_chunks_.end();) {
      entry = entry->first.expired() ? shared_chunks_.erase(entry) : std::next(entry);
    }
  }

 private:
  const std::shared_ptr<BackupContext> context_;
  BackupUsage usage_;
  const std::shared_ptr<RescueUsage> rescue_usage_ = std::make_shared<RescueUsage>();
  std::map<const std::byte*, SegmentBackup> segments_;
  std::map<ChunkId, Backup, std::owner_less<>> shared_chunks_;
  bool has_had_files_ = false;
};

}  // namespace vmm::detail
