#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/backup/arrivals.hpp"
#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/file_reader.hpp"
#include "vmm/detail/backup/reporter.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// Copies blocks and file frames to device memory that the caller has mapped, a window at a time.
/// It never changes a backup.
///
/// After `add`, call `plan`, `start` for each window, and `finish`. Those that have something to
/// load must be started in order.
class Loader {
 public:
  struct Source {
    BackupBlock* block;
    std::size_t origin;           ///< Where its backup's offset zero is, from the window's `base`.
    std::size_t end = unlimited;  ///< The device still has the frames from this offset on.
  };

  struct Window {
    std::byte* base;  ///< Of the addresses that users have.
    Range range;      ///< From `base`.
    std::vector<Source> sources;
    std::span<const FileFrame> file_frames;
    const TagOptions* options;
    std::string_view tag;  ///< For an error message.

    [[nodiscard]] Range addresses() const noexcept {
      return {address_of(base) + range.begin, address_of(base) + range.end};
    }
  };

  /// `arrivals` must be closed before this is destroyed.
  Loader(BackupContext& context, Reporter& reporter, Arrivals& arrivals)
      : reporter_(reporter), arrivals_(arrivals), engine_(context), files_(context, engine_) {}

  /// Windows are numbered from zero as they are added.
  void add(Window window) { jobs_.push_back({std::move(window)}); }

  void plan() {
    std::size_t events = 0;
    for (Job& job : jobs_) {
      arrivals_.expect(job.window.addresses());
      if (!job.window.sources.empty()) job.event = events++;
      for (const Source& source : job.window.sources) plan_copy(job, source);
      if (job.reads_files()) plan_reading(job);
      reporter_.expect(job.bytes);
    }
    engine_.reserve(events);
    arrivals_.open();
  }

  /// After `plan`: takes device memory for a quicker load, if that leaves `keep_free` bytes.
  ///
  /// The first blocks do without it. A load often follows a release, and while the driver clears
  /// the released memory, for a tenth of the time of its copy, only kernels can use the link.
  void try_to_get_device_buffers(std::size_t keep_free) {
    std::vector<CopyJob*> encoded;
    std::size_t largest = 0;
    for (Job& job : jobs_) {
      for (CopyJob& copy : job.copies) {
        if (copy.block->is_plain() || copy.block->buffer() == nullptr) continue;
        encoded.push_back(&copy);
        largest = std::max(largest, copy.block->stored_size());
      }
    }
    for (std::size_t i = 0; i < encoded.size() / 7; ++i) encoded[i]->may_use_device_buffer = false;
    engine_.try_to_get_device_buffers(encoded.size(), largest, keep_free);
  }

  /// Queues a fill, which ends before the next window starts.
  void fill(std::byte* data, std::byte value, std::size_t size) {
    engine_.side_stream().fill(data, value, size);
    is_filling_ = true;
  }

  /// Queues a window's copies. They write through `base`, which is the window's own or an alias.
  void start(std::size_t window, std::byte* base) {
    if (std::exchange(is_filling_, false)) engine_.side_stream().synchronize();
    Job& job = jobs_[window];
    if (job.reads_files()) files_.set_base(job.file_job, base);
    if (job.copies.empty()) {
      if (!job.reads_files()) arrivals_.announce(job.window.addresses(), nullptr);
      return;
    }
    for (std::size_t i = 0; i < job.copies.size(); ++i) {
      job.copies[i].base = base + job.window.sources[i].origin;
    }
    if (job.needs_staging) return staged_.push_back(&job);

    AnyEvent& loaded = engine_.event(job.event);
    engine_.queue_blocks(job.copies, loaded, [&](const AnyStream& stream) {
      for (const CopyJob& copy : job.copies) load(job, copy, copy.block->buffer(), stream);
    });
    if (!job.verifies && !job.reads_files()) arrivals_.announce(job.window.addresses(), &loaded);
  }

  /// Loads the windows that need staging or files, and waits for all.
  void finish() {
    const auto timer = reporter_.copying();
    ParallelJobs staging_threads{
        staged_.size(), CopyEngine::staging_threads, [this](std::size_t job, std::size_t thread) {
          load_staged(*staged_[job], engine_.staging(thread, staging_size_));
        }};
    files_.start();
    std::size_t staged_finished = 0;
    for (const Job& job : jobs_) {
      if (job.copies.empty() && !job.reads_files()) continue;
      if (job.needs_staging) {
        staging_threads.wait_for(++staged_finished);
      } else if (!job.copies.empty()) {
        engine_.event(job.event).synchronize();
      }
      if (job.reads_files()) finish_reading(job);
      verify(job);
      arrivals_.announce(job.window.addresses(), nullptr);
      reporter_.report().loaded_bytes += job.bytes;
      reporter_.advance(job.bytes);
    }
    engine_.free_device_buffers();
  }

 private:
  struct Job {
    Window window;
    std::vector<CopyJob> copies = {};  ///< One for each source.
    std::size_t bytes = 0;             ///< As stored.
    std::size_t event = 0;
    std::size_t file_job = 0;
    bool needs_staging = false;
    bool verifies = false;

    [[nodiscard]] bool reads_files() const noexcept { return !window.file_frames.empty(); }
  };

  static bool is_verified(const Job& job, const CopyJob& copy) {
    return job.window.options->verify && copy.block->has_digests();
  }

  void plan_reading(Job& job) {
    job.file_job = files_.add(job.window.file_frames);
    for (const FileFrame& frame : job.window.file_frames) {
      reporter_.report().kept_bytes += frame.size;
      job.bytes += frame.size;
    }
  }

  void finish_reading(const Job& job) {
    const Frame* arrived = files_.finish(job.file_job).data();
    for (const FileFrame& frame : job.window.file_frames) {
      if (arrived++->digest != frame.digest) frame.fail_changed();
    }
  }

  void plan_copy(Job& job, const Source& source) {
    const BackupBlock& block = *source.block;
    if (PinnedBuffer* buffer = block.buffer(); buffer && buffer->is_pinning_postponed()) {
      buffer->pin_or_postpone(engine_.device());
    }
    job.copies.push_back({.block = source.block, .end = source.end});
    CopyJob& copy = job.copies.back();
    job.verifies = job.verifies || is_verified(job, copy);
    if (!block.is_plain() || is_verified(job, copy)) engine_.table().assign_rows(copy);
    if (block.needs_staging()) {
      job.needs_staging = true;
      staging_size_ = std::max(staging_size_, block.extent()->size());
    }
    for (const FrameRecord& record : copy.frames()) {
      reporter_.report().kept_bytes += record.live_bytes;
      if (record.is_live()) job.bytes += record.stored_size;
    }
  }

  void load(const Job& job, const CopyJob& copy, const PinnedBuffer* from,
            const AnyStream& stream) const {
    engine_.load(copy, from, stream);
    if (is_verified(job, copy) && !copy.rows.empty()) engine_.digest(copy.rows, stream);
  }

  void load_staged(const Job& job, const CopyEngine::Staging& staging) const {
    for (const CopyJob& copy : job.copies) {
      const BackupBlock& block = *copy.block;
      if (block.needs_staging())
        block.extent()->read({staging.buffer->data(), block.stored_size()});
      load(job, copy, block.needs_staging() ? staging.buffer.get() : block.buffer(),
           *staging.stream);
      staging.stream->synchronize();
    }
  }

  void verify(const Job& job) const {
    for (std::size_t i = 0; i < job.copies.size(); ++i) {
      const CopyJob& copy = job.copies[i];
      const auto fail_on = [&](const FrameRecord& record) {
        const std::byte* data = job.window.base + job.window.sources[i].origin + record.offset;
        fail(Cause::damaged, "the " + format_size(record.size) + " at " + format_address(data) +
                                 " in " + quoted_tag(job.window.tag) + " are not what was saved");
      };
      if (const FrameRecord* failed = engine_.table().failed_frame(copy)) fail_on(*failed);
      if (!is_verified(job, copy) || copy.rows.empty()) continue;
      engine_.table().for_each_row(copy, [&](const FrameRecord& record, const Frame& frame) {
        if (frame.digest != record.digest) fail_on(record);
      });
    }
  }

  Reporter& reporter_;
  Arrivals& arrivals_;
  CopyEngine engine_;
  std::vector<Job> jobs_;
  bool is_filling_ = false;
  std::vector<const Job*> staged_;
  std::size_t staging_size_ = 0;
  FileReader files_;
};

}  // namespace vmm::detail
