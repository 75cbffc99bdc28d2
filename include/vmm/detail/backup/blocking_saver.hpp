#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "vmm/detail/backup/pinner.hpp"
#include "vmm/detail/backup/reporter.hpp"
#include "vmm/detail/backup/save_storage.hpp"
#include "vmm/detail/backup/saver.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"

namespace vmm::detail {

/// Whether the driver may have failed with `error` because the device is full. Streams, events,
/// launches and pinning all take a little of its memory, and not all say so when there is none.
inline bool is_due_to_full_device(const Error& error, const AnyDevice& device) noexcept {
  const auto* shortage = dynamic_cast<const OutOfMemory*>(&error);
  if (shortage != nullptr && shortage->resource() == Resource::device) return true;
  const bool is_from_driver = error.cause() == Cause::driver ||
                              (shortage != nullptr && shortage->resource() == Resource::host);
  if (!is_from_driver || error.code() == 0) return false;
  try {
    return device.memory_info().free < 16 * device.granularity();
  } catch (const std::exception&) {
    return false;  // The first error is the one to report.
  }
}

/// Stands in for a `Saver` on a full device. It makes no stream or event, runs no kernel, and
/// copies to pageable memory where that cannot be pinned. So every block is copied whole and stored
/// plain, one at a time. The device must be idle.
class BlockingSaver {
 public:
  BlockingSaver(BackupContext& context, Reporter& reporter, StoragePlanner::MakeRoom make_room)
      : context_(context), reporter_(reporter), make_room_(std::move(make_room)) {}

  /// As `Saver::add`.
  std::size_t add(Backup& backup, const Saver::Source& source, const TagOptions& options) {
    for (auto& [window, block] : backup.blocks()) {
      if (block.is_current() || window >= source.end) continue;
      jobs_.push_back({{&block, source.base}, &backup, &options, {backups_, window}, false});
    }
    return backups_++;
  }

  void run() {
    for (SaveJob& job : jobs_) {
      job.block().begin_saving();
      job.copy_all_frames();
      job.needs_digests = job.options->verify;
    }
    {
      const auto timer = reporter_.pinning();
      lay_out_blocks(jobs_);
      provide_extents(context_, jobs_, make_room_);
    }
    std::vector<PinnedBuffer*> untouched;
    for (const SaveJob& job : jobs_) {
      reporter_.expect(job.bytes_to_copy());
      if (job.block().needs_pinning()) untouched.push_back(job.block().buffer());
    }
    Pinner pinner{context_, untouched};
    for (const SaveJob& job : jobs_) {
      if (job.block().needs_pinning()) {
        const auto timer = reporter_.pinning();
        pinner.next_touched().pin_or_postpone(context_.device());
      }
      save(job);
    }
  }

 private:
  void save(const SaveJob& job) {
    const auto timer = reporter_.copying();
    BackupBlock& block = job.block();
    std::byte* const stored = block.needs_staging() ? staging() : block.buffer()->data();
    std::vector<Range> runs;
    for (const FrameRecord& record : block.frames()) append(runs, record.range());
    std::byte* to = stored;
    for (const Range run : runs) {
      copy(to, job.copy.base + run.begin, run.size());
      to += run.size();
    }
    if (job.needs_digests) digest_frames(block, stored);
    if (block.needs_staging()) block.extent()->write({stored, block.stored_size()});

    job.mark_saved();
    job.backup->count_saved(block.stored_size());
    reporter_.report().saved_bytes += block.stored_size();
    reporter_.advance(block.stored_size());
  }

  /// If only the wait fails, the copy goes on, and its target must not be given up under it. A wait
  /// that fails again and again means a fault, after which nothing runs.
  void copy(std::byte* to, const std::byte* from, std::size_t size) const {
    const AnyDevice& device = context_.device();
    try {
      device.copy(to, from, size);
    } catch (...) {
      for (int attempt = 0; attempt < 3; ++attempt) {
        if (device.quietly([&] { device.synchronize(); })) break;
      }
      throw;
    }
  }

  void digest_frames(BackupBlock& block, const std::byte* stored) const {
    const auto digest = [&](std::size_t frame, std::size_t /*thread*/) {
      FrameRecord& record = block.frames()[frame];
      record.digest = digest_of(context_.key(), {stored + record.stored_offset, record.size});
    };
    const std::size_t count = block.frames().size();
    ParallelJobs{count, context_.threads(), digest}.wait_for(count);
  }

  /// Pageable memory for any one block.
  std::byte* staging() {
    if (!staging_) staging_.emplace(context_.host_memory().map(context_.window_size()));
    return staging_->data();
  }

  BackupContext& context_;
  Reporter& reporter_;
  const StoragePlanner::MakeRoom make_room_;
  std::size_t backups_ = 0;
  std::vector<SaveJob> jobs_;
  std::optional<HostPages> staging_;
};

}  // namespace vmm::detail
