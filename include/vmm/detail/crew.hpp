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

#include "vmm/detail/process.hpp"

namespace vmm::detail {

/// Threads that start numbered jobs in order. After a failure, or once the crew is being destroyed,
/// they start no more.
class Crew {
 public:
  using Work = std::function<void(std::size_t job, std::size_t worker)>;

  Crew(std::size_t jobs, std::size_t workers, Work work) : work_(std::move(work)), done_(jobs) {
    workers = std::min(jobs, workers);
    threads_.reserve(workers);
    try {
      for (std::size_t worker = 0; worker < workers; ++worker) {
        threads_.push_back(start_thread([this, worker] { run(worker); }));
      }
    } catch (...) {
      dismiss();
      throw;
    }
  }
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew() { dismiss(); }

  /// Whether the first `count` jobs are done.
  [[nodiscard]] bool has_done(std::size_t count) {
    const std::lock_guard lock{mutex_};
    return leading_ >= count;
  }

  /// Waits until they are, or throws the first failure.
  void wait_for(std::size_t count) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return leading_ >= count || failure_; });
    if (leading_ < count) std::rethrow_exception(failure_);
  }

 private:
  void run(std::size_t worker) noexcept {
    const Process::Errand errand;
    std::unique_lock lock{mutex_};
    while (next_ < done_.size()) {
      const std::size_t job = next_++;
      lock.unlock();
      try {
        work_(job, worker);
        lock.lock();
        done_[job] = true;
        while (leading_ < done_.size() && done_[leading_]) ++leading_;
      } catch (...) {
        lock.lock();
        if (!failure_) failure_ = std::current_exception();
        next_ = done_.size();
      }
      changed_.notify_all();
    }
  }

  void dismiss() noexcept {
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
  std::size_t leading_ = 0;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace vmm::detail
