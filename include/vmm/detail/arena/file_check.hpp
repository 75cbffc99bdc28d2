#pragma once

#include <cstddef>

#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/backup/copy_engine.hpp"

namespace vmm::detail {

/// Unties what lies in files that were written to, while the device still has the only good copy.
inline void untie_modified_files(const ArenaTag& tag) {
  const SourceFile* last = nullptr;
  bool was_modified = false;
  const auto is_in_modified_file = [&](const FileFrame& frame) {
    if (frame.file.get() != last) was_modified = frame.file->was_modified();
    last = frame.file.get();
    return was_modified;
  };
  tag.backups().for_each_segment([&](SegmentBackup& segment) {
    // The block of a window that has been released in part cannot be saved again.
    const Range rest_of_window{segment.released_end, segment.first_whole_window()};
    for (const FileFrame& frame : segment.files.frames_in(rest_of_window)) {
      if (rest_of_window.empty() || !is_in_modified_file(frame)) continue;
      fail(Cause::invalid_state, frame.file->name() + " was written to after " +
                                     quoted_tag(tag.memory.name()) +
                                     " was released in part, so resume that first");
    }
    segment.untie_if(is_in_modified_file);
  });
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
  const Range rows = engine.add_rows(count);
  engine.reserve(0);
  Range part;
  for_each_unchecked([&](SegmentBackup& segment) {
    // A rollback that failed can have left chunks unmapped, and reading those would fault.
    segment.region.restore(segment.region.whole());
    part = {part.end, part.end + segment.files.frames().size()};
    engine.fill_rows(part, segment.files.frames(), segment.region.data());
  });
  engine.digest(rows, engine.side_stream());
  engine.side_stream().synchronize();

  const Frame* row = engine.rows(rows).data();
  for_each_unchecked([&](SegmentBackup& segment) {
    segment.untie_if([&](const FileFrame& frame) { return row++->digest != frame.digest; });
  });
}

}  // namespace vmm::detail
