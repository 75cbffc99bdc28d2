#pragma once

#include <cstddef>
#include <vector>

#include "vmm/detail/backup/backup_context.hpp"
#include "vmm/detail/backup/pinned_buffer.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"

namespace vmm::detail {

/// Touches buffers on many threads, in order, while the calling thread pins them. More threads that
/// pin would only queue up in the driver.
class Pinner {
 public:
  Pinner(const BackupContext& context, const std::vector<PinnedBuffer*>& buffers)
      : device_(context.device()),
        jobs_(split(buffers)),
        threads_(jobs_.size(), context.threads(), [this](std::size_t job, std::size_t /*worker*/) {
          jobs_[job].buffer->touch(jobs_[job].range);
        }) {}

  /// Waits until the next buffer is touched, and pins it.
  void pin_next() { next_touched().pin(device_); }

  /// The same, for a caller that pins the buffer itself.
  [[nodiscard]] PinnedBuffer& next_touched() {
    PinnedBuffer* buffer = jobs_[next_].buffer;
    while (next_ < jobs_.size() && jobs_[next_].buffer == buffer) ++next_;
    threads_.wait_for(next_);
    return *buffer;
  }

 private:
  struct TouchJob {
    PinnedBuffer* buffer;
    Range range;
  };

  /// Small enough for all threads to share the first buffer, so that copying starts early.
  static std::vector<TouchJob> split(const std::vector<PinnedBuffer*>& buffers) {
    std::vector<TouchJob> jobs;
    for (PinnedBuffer* buffer : buffers) {
      split_at(2 * huge_page_size, {0, buffer->size()},
               [&](Range range) { jobs.push_back({buffer, range}); });
    }
    return jobs;
  }

  const AnyDevice& device_;
  const std::vector<TouchJob> jobs_;
  std::size_t next_ = 0;
  ParallelJobs threads_;
};

}  // namespace vmm::detail
