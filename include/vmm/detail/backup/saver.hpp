#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/pinner.hpp"
#include "vmm/detail/backup/reporter.hpp"
#include "vmm/detail/backup/save_job.hpp"
#include "vmm/detail/backup/save_storage.hpp"
#include "vmm/detail/backup/scanner.hpp"
#include "vmm/detail/backup/storage_planner.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"

namespace vmm::detail {

/// Saves some planned backups. It reads the device and never changes it.
///
/// After `add`, call either `prepare`, or `scan`, `start` and `finish`.
class Saver {
 public:
  /// The device memory that a backup is of.
  struct Source {
    std::byte* base = nullptr;    ///< The address of the backup's offset zero.
    std::size_t end = unlimited;  ///< Windows that start here or later are left out.
    bool may_change = false;      ///< See `SaveJob`. Its blocks then do not become current.
  };

  enum class Order {
    as_added,      ///< `finish_until` needs this.
    pinned_first,  ///< Blocks that have pinned memory keep the link busy while the rest get theirs.
  };

  Saver(BackupContext& context, Reporter& reporter, StoragePlanner::MakeRoom make_room)
      : context_(context),
        reporter_(reporter),
        make_room_(std::move(make_room)),
        engine_(context) {}

  /// Returns the backup's number, in the order in which they are added.
  std::size_t add(Backup& backup, const Source& source, const TagOptions& options) {
    for (auto& [window, block] : backup.blocks()) {
      if (block.is_current() || window >= source.end) continue;
      jobs_.push_back(
          {{&block, source.base}, &backup, &options, {backups_, window}, source.may_change});
    }
    return backups_++;
  }

  /// Only gets the extents. The device may be at work meanwhile.
  void prepare() {
    // A block with digests may turn out to be unchanged, so its stored bytes must stay.
    drop_jobs_if([](const SaveJob& job) { return job.block().has_digests(); });
    set_up_engine();
    get_extents(nullptr);
    const auto timer = reporter_.pinning();
    const std::vector<PinnedBuffer*> buffers = buffers_to_pin();
    Pinner pinner{context_, buffers};
    for (std::size_t i = 0; i < buffers.size(); ++i) pinner.pin_next();
  }

  /// Finds out what has to be copied, and gets extents for it. So that the link does not idle
  /// meanwhile, it starts the encoded blocks that fit the pinned memory of an earlier pause. If it
  /// takes device memory, it leaves `keep_free` bytes.
  void scan(Order order, std::size_t keep_free) {
    if (order == Order::pinned_first) put_pinned_first();
    set_up_engine();
    keep_free_ = keep_free;
    // Saving the first eighth takes longer than looking for changes in the rest.
    const std::size_t rest = jobs_.size() - divide_up(jobs_.size(), 8);
    drop_unchanged(std::span{jobs_}.first(jobs_.size() - rest));
    start_early(order, jobs_.size() - rest);
    drop_unchanged(std::span{jobs_}.last(rest));
    // Freeing an old extent would wait for all that has been started.
    const bool starts_early = started_ != 0 || end_of_next_slice(jobs_.size()) != laid_out_;
    const bool keeps_old_extents = starts_early && has_room_for_old_and_new_extents();
    if (keeps_old_extents) start_early(order, jobs_.size());
    try_to_get_device_buffers();
    get_extents(keeps_old_extents ? &replaced_ : nullptr);
    for (const SaveJob& job : jobs_) bytes_left_ += job.bytes_to_copy();
    reporter_.expect(bytes_left_);
  }

  /// Returns once every copy is under way. Each starts as soon as its buffer is pinned.
  void start() {
    start_staging_threads();
    Pinner pinner{context_, buffers_to_pin()};
    while (started_ < jobs_.size()) {
      if (jobs_[started_].block().needs_pinning()) {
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
    const SaveJob::Position position{backup, end};
    while (finished_ < started_ && jobs_[finished_].position < position) finish_next();
  }

  /// Whether `finish_until` would return at once.
  [[nodiscard]] bool has_saved_until(std::size_t backup, std::size_t end) {
    const SaveJob::Position position{backup, end};
    while (finished_ < started_ && jobs_[finished_].position < position) {
      if (!is_next_done()) return false;
      finish_next();
    }
    return true;
  }

  /// Waits for all that was started.
  void finish() {
    finish_until(backups_, 0);
    engine_.free_device_buffers();
    for (std::unique_ptr<Extent>& extent : replaced_)
      context_.destroy_in_background(std::move(extent));
  }

  [[nodiscard]] bool is_finished() const noexcept { return finished_ == jobs_.size(); }
  /// What the reporter has been told to expect, and has not been copied.
  [[nodiscard]] std::size_t bytes_left() const noexcept { return bytes_left_; }

  /// After `finish`, if any source may change: completes the blocks that were saved from those.
  void digest_stored_bytes() {
    const auto timer = reporter_.scanning();
    const auto digest = [this](std::size_t number, std::size_t /*thread*/) {
      const SaveJob& job = jobs_[number];
      const PinnedBuffer* buffer = job.block().buffer();
      if (job.may_change && buffer != nullptr) digest_copied_frames(job, *buffer);
    };
    ParallelJobs{jobs_.size(), context_.threads(), digest}.wait_for(jobs_.size());
    for (const SaveJob& job : jobs_) {
      if (job.may_change) job.mark_saved();
    }
  }

 private:
  void drop_jobs_if(bool (*test)(const SaveJob&)) noexcept {
    std::size_t count = 0;
    for (const SaveJob& job : jobs_) {
      if (!test(job)) jobs_[count++] = job;
    }
    while (jobs_.size() > count) jobs_.pop_back();
  }

  void drop_unchanged(std::span<SaveJob> jobs) {
    const auto timer = reporter_.scanning();
    find_changes(engine_, jobs);
    drop_jobs_if([](const SaveJob& job) { return job.is_unchanged; });
  }

  void put_pinned_first() {
    std::vector<SaveJob> ordered;
    ordered.reserve(jobs_.size());
    for (const bool is_pinned : {true, false}) {
      for (const SaveJob& job : jobs_) {
        if ((job.block().buffer() != nullptr) == is_pinned) ordered.push_back(job);
      }
    }
    jobs_.swap(ordered);
  }

  [[nodiscard]] std::vector<PinnedBuffer*> buffers_to_pin() const {
    std::vector<PinnedBuffer*> buffers;
    for (const SaveJob& job : jobs_) {
      if (job.block().needs_pinning()) buffers.push_back(job.block().buffer());
    }
    return buffers;
  }

  void set_up_engine() {
    const auto timer = reporter_.scanning();
    for (SaveJob& job : jobs_) {
      job.copy_all_frames();
      job.choose_kernels(true);
      if (job.needs_digests || job.codec != CodecId::plain) engine_.table().assign_rows(job.copy);
    }
    engine_.reserve(jobs_.size());
    if (engine_.table().is_visible_to_kernels()) return;
    for (SaveJob& job : jobs_) job.choose_kernels(false);
  }

  /// Only the first call tries. A block's plain size is the most that its encoded form can take.
  void try_to_get_device_buffers() {
    if (!keep_free_) return;
    std::size_t blocks = 0;
    std::size_t largest = 0;
    for (const SaveJob& job : jobs_) {
      if (job.codec == CodecId::plain || job.options->storage == Storage::disk) continue;
      ++blocks;
      largest = std::max(largest, job.block().plain_size());
    }
    engine_.try_to_get_device_buffers(blocks, largest, *std::exchange(keep_free_, std::nullopt));
  }

  /// Measures the jobs before `end`, for as long as they are encoded and have pinned memory, and
  /// starts those that still fit that memory. With `pinned_first` they move ahead of the others.
  void start_early(Order order, std::size_t end) {
    // Measuring takes the whole device, so it leaves gaps for other work. But it must not delay the
    // loads of a swap, or the pinning of the last blocks.
    const bool leaves_gaps =
        order == Order::pinned_first && !jobs_.empty() && jobs_.back().block().buffer() != nullptr;
    while (true) {
      const std::size_t first = laid_out_;
      const std::size_t last = end_of_next_slice(end);
      if (last == first) return;
      try_to_get_device_buffers();
      if (leaves_gaps && started_ != 0) {
        const auto timer = reporter_.copying();
        // A gap lasts for a quarter of a slice's copies, so the link never runs out of work.
        engine_.event(started_ / 4).synchronize();
      }
      lay_out_until(last);
      for (std::size_t i = first; i < last; ++i) {
        if (!jobs_[i].block().has_suitable_extent(*jobs_[i].options)) continue;
        if (order == Order::as_added && i != started_) break;
        for (std::size_t at = i; at > started_; --at) std::swap(jobs_[at], jobs_[at - 1]);
        start_next();
      }
    }
  }

  /// A slice takes about half a millisecond to measure.
  [[nodiscard]] std::size_t end_of_next_slice(std::size_t end) const {
    std::size_t last = laid_out_;
    for (std::size_t bytes = 0; last < end && bytes < 8 * context_.window_size(); ++last) {
      if (jobs_[last].codec == CodecId::plain || jobs_[last].block().buffer() == nullptr) break;
      bytes += jobs_[last].block().plain_size();
    }
    return last;
  }

  void lay_out_until(std::size_t end) {
    const auto timer = reporter_.scanning();
    const std::span<const SaveJob> jobs = std::span{jobs_}.subspan(laid_out_, end - laid_out_);
    measure_frames(engine_, jobs);
    lay_out_blocks(jobs);
    laid_out_ = end;
  }

  /// Under a cap, or where blocks can spill, old extents would take room that others count on.
  [[nodiscard]] bool has_room_for_old_and_new_extents() const {
    std::size_t bytes = 0;
    for (const SaveJob& job : jobs_) {
      if (job.options->storage != Storage::host) return false;
      bytes += job.block().plain_size();
    }
    return !context_.has_host_cap() && bytes <= context_.host_memory().budget().available();
  }

  /// For all jobs that have not been started.
  void get_extents(Extents* replaced) {
    lay_out_until(jobs_.size());
    const auto timer = reporter_.pinning();
    provide_extents(context_, std::span{jobs_}.subspan(started_), make_room_, replaced);
  }

  void start_staging_threads() {
    std::size_t largest = 0;
    for (std::size_t i = 0; i < jobs_.size(); ++i) {
      if (!jobs_[i].block().needs_staging()) continue;
      staged_.push_back(i);
      largest = std::max(largest, jobs_[i].block().extent()->size());
    }
    staging_threads_.emplace(staged_.size(), CopyEngine::staging_threads,
                             [this, largest](std::size_t job, std::size_t thread) {
                               save_staged(jobs_[staged_[job]], engine_.staging(thread, largest));
                             });
  }

  void save_staged(const SaveJob& job, const CopyEngine::Staging& staging) const {
    engine_.save(job.copy, *staging.buffer, *staging.stream);
    staging.stream->synchronize();
    check_encoded(job);
    if (job.may_change) digest_copied_frames(job, *staging.buffer);
    job.block().extent()->write({staging.buffer->data(), job.block().stored_size()});
  }

  /// Encoding fails only on a frame that was written to after it was measured.
  void check_encoded(const SaveJob& job) const {
    const FrameRecord* failed = engine_.table().failed_frame(job.copy);
    if (failed == nullptr) return;
    fail(Cause::invalid_state, "the " + format_size(failed->size) + " at " +
                                   format_address(job.copy.base + failed->offset) +
                                   " were written to while they were being saved");
  }

  /// For a plain block.
  void digest_copied_frames(const SaveJob& job, const PinnedBuffer& stored) const {
    for (FrameRecord& record : job.block().frames()) {
      if (!record.needs_copy) continue;
      record.digest =
          digest_of(context_.key(), {stored.data() + record.stored_offset, record.size});
    }
  }

  void start_next() {
    const auto timer = reporter_.copying();
    const SaveJob& job = jobs_[started_];
    if (const PinnedBuffer* buffer = job.block().buffer()) {
      engine_.queue_blocks({&job.copy, 1}, engine_.event(started_), [&](const AnyStream& stream) {
        engine_.save(job.copy, *buffer, stream);
      });
    }
    ++started_;
  }

  bool is_next_done() {
    const BackupBlock& block = jobs_[finished_].block();
    if (block.needs_staging()) return staging_threads_->has_done(staged_finished_ + 1);
    return block.buffer() == nullptr || engine_.event(finished_).is_complete();
  }

  void finish_next() {
    const SaveJob& job = jobs_[finished_];
    if (job.block().needs_staging()) {
      staging_threads_->wait_for(staged_finished_ + 1);
      ++staged_finished_;
    } else if (job.block().buffer() != nullptr) {
      engine_.event(finished_).synchronize();
      check_encoded(job);
    }
    ++finished_;
    if (!job.may_change) job.mark_saved();
    const std::size_t bytes = job.bytes_to_copy();
    job.backup->count_saved(bytes);
    reporter_.report().saved_bytes += bytes;
    bytes_left_ -= bytes;
    reporter_.advance(bytes);
  }

  BackupContext& context_;
  Reporter& reporter_;
  const StoragePlanner::MakeRoom make_room_;
  CopyEngine engine_;
  std::size_t backups_ = 0;
  std::vector<SaveJob> jobs_;
  std::optional<std::size_t> keep_free_;  // From `scan`, until device buffers have been tried for.
  Extents replaced_;
  // How many jobs have been laid out, started and finished.
  std::size_t laid_out_ = 0;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;

  std::size_t bytes_left_ = 0;
  std::vector<std::size_t> staged_;  // The numbers of the jobs that need staging.
  std::size_t staged_finished_ = 0;
  std::optional<ParallelJobs> staging_threads_;  // Last, so that they stop first.
};

}  // namespace vmm::detail
