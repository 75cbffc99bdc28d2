#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/file_backup.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"

namespace vmm::detail {

/// Reads frames from their files into device memory, and digests what has arrived there.
///
/// One thread copies from the page cache at a fraction of the link's speed, so many do. Each reads
/// a *batch* of frames into one of its two pinned slots while the device copies from the other.
///
/// After `add`, call the engine's `reserve`, `set_base` for each job, `start`, and `finish` for
/// each job in order.
class FileReader {
 public:
  /// The engine must outlive this.
  FileReader(const BackupContext& context, CopyEngine& engine)
      : context_(context), engine_(engine), batch_size_(frames_in_batch * context.frame_size()) {}

  /// The frames must not be empty, and must outlive this. Returns the job's number.
  std::size_t add(std::span<const FileFrame> frames) {
    for (std::size_t first = 0; first < frames.size();) {
      std::size_t last = first;
      std::size_t bytes = 0;
      while (last < frames.size() && bytes + frames[last].size <= batch_size_) {
        bytes += frames[last++].size;
      }
      batches_.push_back({jobs_.size(), frames.subspan(first, last - first), bytes});
      first = last;
    }
    jobs_.push_back({frames, engine_.table().add_rows(frames.size()), batches_.size()});
    return jobs_.size() - 1;
  }

  /// `base` is the device address of offset zero.
  void set_base(std::size_t job, std::byte* base) noexcept { jobs_[job].base = base; }

  void start() {
    if (batches_.empty()) return;
    const std::size_t threads = std::min(context_.threads(), batches_.size());
    // The last events are for `finish`, one for each stream.
    staging_ = &engine_.file_staging(2 * threads * batch_size_, 2 * threads + streams);
    turns_.resize(threads);
    threads_.emplace(batches_.size(), threads, [this](std::size_t batch, std::size_t thread) {
      read(batches_[batch], thread);
    });
  }

  /// Waits until a job's frames are on the device. Returns a row for each, with its digest.
  std::span<const Frame> finish(std::size_t number) {
    const Job& job = jobs_[number];
    threads_->wait_for(job.batches_end);
    AnyEvent* copied = &staging_->events[2 * turns_.size()];
    for (std::size_t i = 0; i < streams; ++i) copied[i].record(engine_.main_stream(i));
    for (std::size_t i = 0; i < streams; ++i) copied[i].block(engine_.side_stream());
    engine_.table().fill_rows(job.rows, job.frames, job.base);
    engine_.digest(job.rows, engine_.side_stream());
    engine_.side_stream().synchronize();
    return engine_.table().rows(job.rows);
  }

  /// In place of `reserve` and all calls of `finish`. It needs no kernels.
  void finish_without_digests() {
    threads_->wait_for(batches_.size());
    for (std::size_t i = 0; i < streams; ++i) engine_.main_stream(i).synchronize();
  }

 private:
  /// 2 MiB with the usual frames. Batches of 8 MiB took 1.4 times as long.
  static constexpr std::size_t frames_in_batch = 8;
  static constexpr std::size_t streams = 2;

  struct Job {
    std::span<const FileFrame> frames;
    Range rows;
    std::size_t batches_end;  ///< Its batches, and those of earlier jobs, come before this one.
    std::byte* base = nullptr;
  };

  struct Batch {
    std::size_t job;
    std::span<const FileFrame> frames;
    std::size_t size;
  };

  /// Calls `visit(first frame, its offset in the batch, bytes)` for each run of frames, of which
  /// each `follows` the one before.
  template <class Follows, class Visit>
  static void for_each_run(std::span<const FileFrame> frames, Follows follows, Visit visit) {
    for (std::size_t next = 0, offset = 0; next < frames.size();) {
      const FileFrame& first = frames[next];
      std::size_t size = first.size;
      for (++next; next < frames.size() && follows(frames[next - 1], frames[next]); ++next) {
        size += frames[next].size;
      }
      visit(first, offset, size);
      offset += size;
    }
  }

  static bool follows_in_file(const FileFrame& a, const FileFrame& b) noexcept {
    return a.file == b.file && a.hold == b.hold && a.file_offset + a.size == b.file_offset;
  }
  static bool follows_on_device(const FileFrame& a, const FileFrame& b) noexcept {
    return a.range().end == b.offset;
  }

  void read(const Batch& batch, std::size_t thread) {
    const std::size_t slot = 2 * thread + turns_[thread]++ % 2;
    std::byte* staged = staging_->buffer->data() + slot * batch_size_;
    AnyEvent& is_free = staging_->events[slot];
    is_free.synchronize();
    for_each_run(batch.frames, follows_in_file,
                 [&](const FileFrame& first, std::size_t offset, std::size_t size) {
                   first.read({staged + offset, size});
                 });
    const std::lock_guard lock{queue_mutex_};
    engine_.queue_copies(batch.size, is_free, [&](const AnyStream& stream) {
      for_each_run(batch.frames, follows_on_device,
                   [&](const FileFrame& first, std::size_t offset, std::size_t size) {
                     stream.copy(jobs_[batch.job].base + first.offset, staged + offset, size);
                   });
    });
  }

  const BackupContext& context_;
  CopyEngine& engine_;
  const std::size_t batch_size_;
  std::vector<Job> jobs_;
  std::vector<Batch> batches_;
  CopyStreams::FileStaging* staging_ = nullptr;
  std::vector<std::size_t> turns_;       // How many batches each thread has read.
  std::mutex queue_mutex_;               // The engine queues copies for one thread at a time.
  std::optional<ParallelJobs> threads_;  // Last, so that they stop first.
};

}  // namespace vmm::detail
