#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "vmm/detail/base/process.hpp"
#include "vmm/detail/base/start_thread.hpp"

namespace vmm::detail {

/// Runs tasks in order, on a thread that starts with the first. Tasks must not throw, nor own the
/// `BackgroundThread`.
class BackgroundThread {
 public:
  BackgroundThread() = default;
  BackgroundThread(const BackgroundThread&) = delete;
  BackgroundThread& operator=(const BackgroundThread&) = delete;

  /// Runs what is left first.
  ~BackgroundThread() {
    {
      const std::lock_guard lock{mutex_};
      closing_ = true;
    }
    changed_.notify_all();
    if (thread_.joinable()) thread_.join();
  }

  void post(std::function<void()> task) {
    {
      const std::lock_guard lock{mutex_};
      if (!thread_.joinable()) thread_ = start_thread([this] { run(); });
      tasks_.push_back(std::move(task));
    }
    changed_.notify_all();
  }

  /// Waits until no task is left.
  void drain() {
    std::unique_lock lock{mutex_};
    ++waiters_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return tasks_.empty(); });
    --waiters_;
  }

  /// For a task: sleeps for `time`, but not while anyone waits for the tasks to end.
  void rest(std::chrono::duration<double> time) noexcept {
    std::unique_lock lock{mutex_};
    changed_.wait_for(lock, time, [&] {
      return closing_ || waiters_ != 0 || Process::is_background_work_awaited();
    });
  }

 private:
  void run() {
    std::unique_lock lock{mutex_};
    while (true) {
      changed_.wait(lock, [&] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      const Process::ExitGuard guard;  // For all, so that nobody takes a gap for the end.
      while (!tasks_.empty()) {
        std::function<void()>& task = tasks_.front();
        lock.unlock();
        task();
        task = nullptr;
        lock.lock();
        tasks_.pop_front();
      }
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::function<void()>> tasks_;
  int waiters_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace vmm::detail
