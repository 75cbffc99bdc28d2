#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/pinner.hpp"
#include "vmm/detail/backup/reporter.hpp"
#include "vmm/detail/backup/storage_planner.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"

namespace vmm::detail {

/// Makes some planned backups current. It reads the device and never changes it.
///
/// After `add`, call either `prepare`, or `scan`, `start` and `finish`.
class Saver {
 public:
  Saver(BackupContext& context, Reporter& reporter)
      : context_(context), reporter_(reporter), engine_(context) {}

  /// `base` is the device address of the backup's offset zero. Backups are saved in the order in
  /// which they are added. Returns its number in that order.
  std::size_t add(Backup& backup, std::byte* base, const TagOptions& options) {
    for (auto& [window, block] : backup.blocks()) {
      if (block.is_current()) continue;
      jobs_.push_back({{&block, base},
                       &backup,
                       &options,
                       {backups_, window},
                       select_codec(options),
                       options.detect_changes || options.verify});
    }
    return backups_++;
  }

  /// Only gets the extents. The device may be at work meanwhile.
  void prepare() {
    // A block with digests may turn out to be unchanged, so its stored bytes must stay.
    std::erase_if(jobs_, [](const Job& job) { return job.copy.block->has_digests(); });
    set_up_engine();
    get_extents(jobs_);
    const auto timer = reporter_.pinning();
    Pinner pinner{context_, buffers_to_pin()};
    for (const Job& job : jobs_) {
      if (job.copy.block->needs_pinning()) pinner.pin_next();
    }
  }

  /// Finds out what has to be copied, and gets extents for it. The device must be idle.
  void scan() {
    set_up_engine();
    find_changes();
    // Measuring all blocks first would leave the link idle for 2% of the time, so the first few are
    // started early: those that are encoded, and still have pinned memory from an earlier pause.
    const std::span<Job> jobs{jobs_};
    std::size_t head = 0;
    while (head < std::min<std::size_t>(jobs.size(), 8) && jobs[head].codec != CodecId::plain &&
           jobs[head].copy.block->buffer() != nullptr) {
      ++head;
    }
    get_extents(jobs.first(head));
    while (started_ < head && !jobs[started_].copy.block->needs_pinning()) start_next();
    get_extents(jobs.subspan(head));
    for (const Job& job : jobs_) reporter_.expect(bytes_to_copy(job));
  }

  /// Returns once every copy is under way. Each starts as soon as its buffer is pinned.
  void start() {
    start_staging_threads();
    Pinner pinner{context_, buffers_to_pin()};
    while (started_ < jobs_.size()) {
      if (jobs_[started_].copy.block->needs_pinning()) {
        const auto timer = reporter_.pinning();
        pinner.pin_next();
      }
      start_next();
      while (finished_ + 1 < started_ && is_next_done()) finish_next();
    }
  }

  /// Waits until the backups before number `backup` are current, and that one up to offset `end`.
  void finish_until(std::size_t backup, std::size_t end) {
    const auto timer = reporter_.copying();
    while (finished_ < started_ && jobs_[finished_].position < Position{backup, end}) finish_next();
  }

  /// Waits for all that was started.
  void finish() { finish_until(backups_, 0); }

 private:
  using Position = std::pair<std::size_t, std::size_t>;  // The backup's number, and the window.

  struct Job {
    CopyJob copy;
    Backup* backup;
    const TagOptions* options;
    Position position;
    CodecId codec;
    bool needs_digests;
  };

  static std::size_t bytes_to_copy(const Job& job) {
    std::size_t bytes = 0;
    for (const FrameRecord& record : job.copy.block->frames()) {
      if (record.needs_copy) bytes += record.stored_size;
    }
    return bytes;
  }

  static void copy_all_frames(const Job& job) {
    for (FrameRecord& record : job.copy.block->frames()) record.needs_copy = true;
  }

  static void mark_saved(const Job& job) {
    using Digests = BackupBlock::Digests;
    job.copy.block->mark_saved(*job.options,
                               job.needs_digests ? Digests::present : Digests::absent);
  }

  [[nodiscard]] std::vector<PinnedBuffer*> buffers_to_pin() const {
    std::vector<PinnedBuffer*> buffers;
    for (const Job& job : jobs_) {
      if (job.copy.block->needs_pinning()) buffers.push_back(job.copy.block->buffer());
    }
    return buffers;
  }

  void set_up_engine() {
    const auto timer = reporter_.scanning();
    for (Job& job : jobs_) {
      copy_all_frames(job);
      if (job.needs_digests || job.codec != CodecId::plain) engine_.assign_rows(job.copy);
    }
    engine_.reserve(jobs_.size());
    if (engine_.can_run_kernels()) return;
    // Codecs and change detection only save time. Verifying is a promise, and fails at its kernel.
    for (Job& job : jobs_) {
      job.codec = CodecId::plain;
      job.needs_digests = job.options->verify;
    }
  }

  /// Drops the jobs that have nothing to copy.
  void find_changes() {
    const auto timer = reporter_.scanning();
    std::vector<Range> rows;  // Joined, for as few launches as can be.
    for (const Job& job : jobs_) {
      if (!job.needs_digests) continue;
      engine_.fill_rows(job.copy);
      append(rows, job.copy.rows);
    }
    for (const Range run : rows) engine_.digest(run, engine_.side_stream());
    if (!rows.empty()) engine_.side_stream().synchronize();

    for (const Job& job : jobs_) {
      const bool comparable =
          job.needs_digests && job.options->detect_changes && job.copy.block->has_digests();
      job.copy.block->begin_saving();
      if (!job.needs_digests) continue;
      bool changed = false;
      engine_.for_each_row(job.copy, [&](FrameRecord& record, const Frame& frame) {
        record.needs_copy = !comparable || record.digest != frame.digest;
        record.digest = frame.digest;
        changed = changed || record.needs_copy;
      });
      if (!changed) mark_saved(job);
    }
    std::erase_if(jobs_, [](const Job& job) { return job.copy.block->is_current(); });
  }

  /// Has each job's codec say how large its frames will be.
  void measure(std::span<Job> jobs) {
    const auto timer = reporter_.scanning();
    std::map<CodecId, std::vector<Range>> rows;
    for (const Job& job : jobs) {
      if (job.codec == CodecId::plain) continue;
      engine_.fill_rows(job.copy);
      append(rows[job.codec], job.copy.rows);
    }
    for (const auto& [codec, runs] : rows) {
      for (const Range run : runs) engine_.measure(codec, run, engine_.side_stream());
    }
    if (!rows.empty()) engine_.side_stream().synchronize();

    for (const Job& job : jobs) {
      if (job.codec == CodecId::plain) continue;
      engine_.for_each_row(job.copy, [](FrameRecord& record, const Frame& frame) {
        record.stored_size = frame.packed_size;
        record.pattern = frame.pattern;
      });
    }
  }

  void get_extents(std::span<Job> jobs) {
    measure(jobs);
    const auto timer = reporter_.pinning();
    StoragePlanner planner{context_};
    for (const Job& job : jobs) {
      BackupBlock& block = *job.copy.block;
      const bool was_plain = block.is_plain();
      block.lay_out(job.codec);
      const bool keeps_extent = block.has_suitable_extent(*job.options);
      if (!keeps_extent) planner.add(*job.backup, block, *job.options);
      // Only plain bytes that the device reaches directly can be updated frame by frame.
      const bool updatable =
          keeps_extent && was_plain && block.is_plain() && !block.needs_staging();
      if (!updatable) copy_all_frames(job);
    }
    planner.allocate();
  }

  void start_staging_threads() {
    std::size_t largest = 0;
    for (const Job& job : jobs_) {
      if (!job.copy.block->needs_staging()) continue;
      staged_.push_back(&job.copy);
      largest = std::max(largest, job.copy.block->extent()->size());
    }
    staging_threads_.emplace(staged_.size(), CopyEngine::staging_threads,
                             [this, largest](std::size_t job, std::size_t thread) {
                               save_staged(*staged_[job], engine_.staging(thread, largest));
                             });
  }

  void save_staged(const CopyJob& job, const CopyEngine::Staging& staging) const {
    engine_.save(job, *staging.buffer, *staging.stream);
    staging.stream->synchronize();
    job.block->extent()->write({staging.buffer->data(), job.block->stored_size()});
  }

  void start_next() {
    const auto timer = reporter_.copying();
    const CopyJob& job = jobs_[started_].copy;
    if (const PinnedBuffer* buffer = job.block->buffer()) {
      const AnyStream& stream = engine_.stream_for(*job.block);
      engine_.save(job, *buffer, stream);
      engine_.event(started_).record(stream);
    }
    ++started_;
  }

  bool is_next_done() {
    const BackupBlock& block = *jobs_[finished_].copy.block;
    if (block.needs_staging()) return staging_threads_->has_done(staged_finished_ + 1);
    return block.buffer() == nullptr || engine_.event(finished_).is_complete();
  }

  void finish_next() {
    const Job& job = jobs_[finished_];
    if (job.copy.block->needs_staging()) {
      staging_threads_->wait_for(staged_finished_ + 1);
      ++staged_finished_;
    } else if (job.copy.block->buffer() != nullptr) {
      engine_.event(finished_).synchronize();
    }
    ++finished_;
    mark_saved(job);
    const std::size_t bytes = bytes_to_copy(job);
    reporter_.report().saved_bytes += bytes;
    reporter_.advance(bytes);
  }

  BackupContext& context_;
  Reporter& reporter_;
  CopyEngine engine_;
  std::size_t backups_ = 0;
  std::vector<Job> jobs_;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;

  std::vector<const CopyJob*> staged_;
  std::size_t staged_finished_ = 0;
  std::optional<ParallelJobs> staging_threads_;  // Last, so that they stop first.
};

}  // namespace vmm::detail
