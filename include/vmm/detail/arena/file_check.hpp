#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/backup/copy_engine.hpp"

namespace vmm::detail {

inline RescueTarget rescue_target_of(const BackupContext& context, const ArenaTag& tag) {
  return {&context.host_memory(), context.threads(), tag.options->storage, tag.options->directory,
          tag.backups().rescue_usage()};
}

/// Says whether a frame's bytes can still be had from its file. It asks once for a run of frames.
class IntactTest {
 public:
  bool operator()(const FileFrame& frame) noexcept {
    if (frame.hold) return frame.hold->is_reliable();
    if (frame.file.get() != last_) is_intact_ = frame.file->is_intact();
    last_ = frame.file.get();
    return is_intact_;
  }

 private:
  const SourceFile* last_ = nullptr;
  bool is_intact_ = false;
};

/// The block of a window that has been released in part cannot be saved again, so its frames cannot
/// be untied. Those that the device still has, and their file has not, get a rescue copy instead.
inline void rescue_rest_of_window(SegmentBackup& segment, const AnyDevice& device,
                                  const RescueTarget& target) {
  const Range rest{segment.released_end, segment.first_whole_window()};
  if (rest.empty()) return;
  IntactTest is_intact;
  FramesByFile lost;
  for (FileFrame& frame : overlapping(segment.files.frames_to_hold(), rest)) {
    if (!is_intact(frame)) lost[frame.file.get()].push_back(&frame);
  }
  for (const auto& entry : lost) {
    // A rollback that failed can have left chunks unmapped, and reading those would fault.
    segment.region.restore({segment.released_end, segment.region.size()});
    const std::shared_ptr<FileHold> hold = make_hold(entry.second, target);
    hold->rescue_from([&](std::uint64_t offset, std::span<std::byte> to) {
      for (const FileFrame* frame : entry.second) {
        const Range both = overlap(frame->range_in_file(), {offset, offset + to.size()});
        if (both.empty()) continue;
        device.copy(to.data() + (both.begin - offset),
                    segment.region.data() + frame->offset + (both.begin - frame->file_offset),
                    both.size());
      }
    });
    for (FileFrame* frame : entry.second) frame->hold = hold;
  }
}

/// Unties what lies in files that a writer has had or asked for, while the device still has the
/// only good copy.
inline void untie_lost_files(const ArenaTag& tag) {
  IntactTest is_intact;
  tag.backups().for_each_segment([&](SegmentBackup& segment) {
    segment.untie_if([&](const FileFrame& frame) { return !is_intact(frame); });
  });
}

/// Before a pause relies on files. Each frame that stays tied to a leased one can be read again
/// whoever writes to it, until the tag is resident again. The device must be idle.
inline void secure_files(const BackupContext& context, const ArenaTag& tag) {
  const RescueTarget target = rescue_target_of(context, tag);
  FrameHolder holder;
  tag.backups().for_each_segment(
      [&](SegmentBackup& segment) { holder.add(segment.files.frames_to_hold()); });
  holder.hold(target);
  tag.backups().for_each_segment(
      [&](SegmentBackup& segment) { rescue_rest_of_window(segment, context.device(), target); });
  untie_lost_files(tag);
}

/// Unties the frames that no longer hold what was loaded. The device must be idle.
inline void untie_changed_frames(BackupContext& context, const ArenaTag& tag) {
  std::size_t count = 0;
  const auto for_each_unchecked = [&](auto visit) {
    tag.backups().for_each_segment([&](SegmentBackup& segment) {
      if (!segment.files.is_current()) visit(segment);
    });
  };
  for_each_unchecked([&](SegmentBackup& segment) { count += segment.files.frames().size(); });
  if (count == 0) return;

  CopyEngine engine{context};
  const Range rows = engine.table().add_rows(count);
  engine.reserve(0);
  Range part;
  for_each_unchecked([&](SegmentBackup& segment) {
    // A rollback that failed can have left chunks unmapped, and reading those would fault.
    segment.region.restore(segment.region.whole());
    part = {part.end, part.end + segment.files.frames().size()};
    engine.table().fill_rows(part, segment.files.frames(), segment.region.data());
  });
  engine.digest(rows, engine.side_stream());
  engine.side_stream().synchronize();

  const Frame* row = engine.table().rows(rows).data();
  for_each_unchecked([&](SegmentBackup& segment) {
    segment.untie_if([&](const FileFrame& frame) { return row++->digest != frame.digest; });
  });
}

}  // namespace vmm::detail
