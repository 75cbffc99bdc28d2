#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <ctime>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "vmm/detail/base/start_thread.hpp"
#include "vmm/detail/os/file_lease.hpp"

namespace vmm::detail {

/// The owner of a `FileLease`.
class LeaseHolder {
 public:
  LeaseHolder() = default;
  LeaseHolder(const LeaseHolder&) = delete;
  LeaseHolder& operator=(const LeaseHolder&) = delete;
  virtual ~LeaseHolder() = default;

  /// A writer has asked for the file. Returns whether the lease has been released; if not, it is
  /// called again later. The writer may be any thread of this process, with any lock held, so this
  /// must not wait for the arena, the driver or a user's code.
  virtual bool give_way() noexcept = 0;
};

/// A thread that learns which file leases writers are waiting for, and tells their holders. It
/// starts with the first lease. Thread-safe.
class LeaseWatcher {
 public:
  LeaseWatcher() = default;
  LeaseWatcher(const LeaseWatcher&) = delete;
  LeaseWatcher& operator=(const LeaseWatcher&) = delete;

  ~LeaseWatcher() {
    if (!thread_.joinable()) return;
    {
      const std::lock_guard lock{mutex_};
      is_closing_ = true;
      ::pthread_kill(thread_.native_handle(), lease_signal);
    }
    changed_.notify_all();
    thread_.join();
  }

  /// For `FileLease::take`.
  [[nodiscard]] pid_t thread_id() {
    Guard lock{mutex_};
    if (!thread_.joinable()) thread_ = start_thread([this] { run(); });
    changed_.wait(lock, [&] { return thread_id_ != 0; });
    return thread_id_;
  }

  /// For a lease that has been taken. The holder keeps `fd` open while it lives.
  void watch(int fd, std::weak_ptr<LeaseHolder> holder) {
    const std::lock_guard lock{mutex_};
    holders_.insert_or_assign(fd, std::move(holder));
    changed_.notify_all();
  }

 private:
  using Guard = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;

  // A signal names one descriptor, and those that arrive while it is pending are lost. So all
  // leases are checked shortly after a signal. They are also checked now and then without one,
  // since the kernel may send none to a process that has changed its user.
  static constexpr std::chrono::milliseconds check_after_signal{5};
  static constexpr std::chrono::milliseconds check_interval{500};

  void run() noexcept {
    sigset_t signals{};
    ::sigemptyset(&signals);
    ::sigaddset(&signals, lease_signal);
    ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);

    Guard lock{mutex_};
    thread_id_ = static_cast<pid_t>(::syscall(SYS_gettid));
    changed_.notify_all();
    bool had_signal = false;
    for (Clock::time_point last_check = Clock::now();;) {
      changed_.wait(lock, [&] { return is_closing_ || !holders_.empty(); });
      if (is_closing_) return;
      had_signal = serve_signal(lock, signals, had_signal ? check_after_signal : check_interval);
      if (had_signal && Clock::now() - last_check < check_interval) continue;
      for (int fd = -1; !is_closing_ && holders_.upper_bound(fd) != holders_.end();) {
        fd = holders_.upper_bound(fd)->first;
        check(lock, fd);
      }
      last_check = Clock::now();
    }
  }

  /// Returns whether a lease's signal came within `limit`, which is less than a second.
  bool serve_signal(Guard& lock, const sigset_t& signals, std::chrono::nanoseconds limit) noexcept {
    const timespec timeout{0, limit.count()};
    siginfo_t info{};
    lock.unlock();
    const bool has_come = ::sigtimedwait(&signals, &info, &timeout) == lease_signal;
    lock.lock();
    if (!has_come || is_closing_) return false;
    if (info.si_code == POLL_MSG) {
      check(lock, info.si_fd);
      return true;
    }
    // It was meant for the program. Send it again, and stay out of its way for a while.
    ::kill(::getpid(), lease_signal);
    changed_.wait_for(lock, check_interval, [&] { return is_closing_; });
    return false;
  }

  /// It gives up the lock. The descriptor may have been closed, and its number used again.
  void check(Guard& lock, int fd) noexcept {
    const auto entry = holders_.find(fd);
    if (entry == holders_.end()) return;
    if (entry->second.expired()) {
      holders_.erase(entry);
      return;
    }
    if (FileLease::is_unbroken(fd)) return;
    std::shared_ptr<LeaseHolder> holder = entry->second.lock();
    lock.unlock();
    if (holder && holder->give_way()) {
      const std::lock_guard again{mutex_};
      holders_.erase(fd);
    }
    holder.reset();
    lock.lock();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::weak_ptr<LeaseHolder>> holders_;  // By descriptor.
  pid_t thread_id_ = 0;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace vmm::detail
