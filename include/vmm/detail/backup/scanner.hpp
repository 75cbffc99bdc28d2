#pragma once

// The kernels that read device memory before a save: what has changed, and how well it encodes.

#include <span>
#include <vector>

#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/save_job.hpp"

namespace vmm::detail {

/// Sets each frame's `digest` and `needs_copy`. A block with nothing to copy is marked as saved,
/// and its job as unchanged.
inline void find_changes(const CopyEngine& engine, std::span<SaveJob> jobs) {
  std::vector<Range> rows;  // Joined, for as few launches as can be.
  for (const SaveJob& job : jobs) {
    if (!job.needs_digests) continue;
    engine.table().fill_rows(job.copy);
    append(rows, job.copy.rows);
  }
  for (const Range run : rows) engine.digest(run, engine.side_stream());
  if (!rows.empty()) engine.side_stream().synchronize();

  for (SaveJob& job : jobs) {
    job.block().begin_saving();
    if (!job.needs_digests) continue;
    job.is_unchanged = true;
    engine.table().for_each_row(job.copy, [&](FrameRecord& record, const Frame& frame) {
      record.needs_copy = !job.compares || record.digest != frame.digest;
      record.digest = frame.digest;
      if (record.needs_copy) job.is_unchanged = false;
    });
    if (job.is_unchanged) job.mark_saved();
  }
}

/// Has each job's codec set the `stored_size` of its frames.
inline void measure_frames(const CopyEngine& engine, std::span<const SaveJob> jobs) {
  Range run;  // Rows with one codec, for as few launches as can be.
  CodecId codec = CodecId::plain;
  for (const SaveJob& job : jobs) {
    if (job.codec == CodecId::plain) continue;
    engine.table().fill_rows(job.copy);
    if (job.codec != codec || job.copy.rows.begin != run.end) {
      if (!run.empty()) engine.measure(codec, run, engine.side_stream());
      run.begin = job.copy.rows.begin;
      codec = job.codec;
    }
    run.end = job.copy.rows.end;
  }
  if (run.empty()) return;
  engine.measure(codec, run, engine.side_stream());
  engine.side_stream().synchronize();

  for (const SaveJob& job : jobs) {
    if (job.codec == CodecId::plain) continue;
    engine.table().for_each_row(job.copy, [](FrameRecord& record, const Frame& frame) {
      record.stored_size = frame.packed_size;
      record.pattern = frame.pattern;
    });
  }
}

}  // namespace vmm::detail
