#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/base/process.hpp"
#include "vmm/detail/base/start_thread.hpp"

namespace vmm::detail {

/// Threads that start numbered jobs in order. After a failure, or once this is being destroyed,
/// they start no more.
class ParallelJobs {
 public:
  using Work = std::function<void(std::size_t job, std::size_t worker)>;

  ParallelJobs(std::size_t jobs, std::size_t workers, Work work)
      : work_(std::move(work)), done_(jobs) {
    workers = std::min(jobs, workers);
    threads_.reserve(workers);
    try {
      for (std::size_t worker = 0; worker < workers; ++worker) {
        threads_.push_back(start_thread([this, worker] { run(worker); }));
      }
    } catch (...) {
      stop();
      throw;
    }
  }
  ParallelJobs(const ParallelJobs&) = delete;
  ParallelJobs& operator=(const ParallelJobs&) = delete;
  ~ParallelJobs() { stop(); }

  /// Whether the first `count` jobs are done.
  [[nodiscard]] bool has_done(std::size_t count) {
    const std::lock_guard lock{mutex_};
    return first_unfinished_ >= count;
  }

  /// Waits until they are, or throws the first failure.
  void wait_for(std::size_t count) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return first_unfinished_ >= count || failure_; });
    if (first_unfinished_ < count) std::rethrow_exception(failure_);
  }

 private:
  void run(std::size_t worker) noexcept {
    const Process::ExitGuard guard;
    std::unique_lock lock{mutex_};
    while (next_ < done_.size()) {
      const std::size_t job = next_++;
      lock.unlock();
      try {
        work_(job, worker);
        lock.lock();
        done_[job] = true;
        while (first_unfinished_ < done_.size() && done_[first_unfinished_]) ++first_unfinished_;
      } catch (...) {
        lock.lock();
        if (!failure_) failure_ = std::current_exception();
        next_ = done_.size();
      }
      changed_.notify_all();
    }
  }

  void stop() noexcept {
    {
      const std::lock_guard lock{mutex_};
      next_ = done_.size();
    }
    for (std::thread& thread : threads_) thread.join();
  }

  const Work work_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> done_;
  std::size_t next_ = 0;
  std::size_t first_unfinished_ = 0;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace vmm::detail
