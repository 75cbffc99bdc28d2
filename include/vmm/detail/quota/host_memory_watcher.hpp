#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "vmm/detail/base/process.hpp"
#include "vmm/detail/base/start_thread.hpp"
#include "vmm/detail/quota/host_memory_ledgers.hpp"

namespace vmm::detail {

/// Host memory that is held only to save time. A `HostMemoryWatcher`'s thread calls these.
class HostMemoryCache {
 public:
  virtual ~HostMemoryCache() = default;

  /// At least what `shrink` could give back.
  [[nodiscard]] virtual std::size_t size() const = 0;
  /// Gives back `bytes` if it can, waits until they have gone, and returns how many did.
  virtual std::size_t shrink(std::size_t bytes) = 0;
  /// Waits for memory that is on its way back already.
  virtual void settle() = 0;
};

/// Shrinks a cache when the machine or a cgroup runs short, or a call in any of this user's
/// processes waits for memory. The kernel sends no notice that all processes may ask for, so a
/// thread reads its figures, and only while the cache holds something. Thread-safe.
class HostMemoryWatcher {
 public:
  /// Both must outlive this.
  HostMemoryWatcher(const HostMemoryTopics& topics, HostMemoryCache& cache) noexcept
      : topics_(topics), cache_(cache) {}
  HostMemoryWatcher(const HostMemoryWatcher&) = delete;
  HostMemoryWatcher& operator=(const HostMemoryWatcher&) = delete;

  ~HostMemoryWatcher() {
    {
      const std::lock_guard lock{mutex_};
      is_closing_ = true;
    }
    changed_.notify_all();
    if (thread_.joinable()) thread_.join();
  }

  /// Call it once the cache has grown by `bytes`. Returns the bytes that the host is short of now.
  [[nodiscard]] std::size_t add(std::size_t bytes) {
    const std::lock_guard lock{mutex_};
    if (!thread_.joinable()) thread_ = start_thread([this] { run(); });
    if (!watch_) {
      watch_.emplace(topics_);
      changed_.notify_all();
    }
    added_ += bytes;
    watch_->cached.set_own(watch_->cached.own() + bytes);
    return measure().shortfall;
  }

 private:
  using Interval = std::chrono::milliseconds;
  static constexpr Interval shortest_interval{10};
  static constexpr Interval longest_interval{100};
  /// About what the threads of a large machine can touch in a millisecond.
  static constexpr std::size_t fastest_growth = 32_MiB;
  /// Other processes give way at the same time, so the shortfall is measured again after this much.
  static constexpr std::size_t largest_step = 1_GiB;

  struct Watch {
    explicit Watch(const HostMemoryTopics& topics)
        : limits(host_memory_limits()),
          claimed(topics.claimed, limits),
          wanted(topics.wanted, limits),
          cached(topics.cached, limits) {}

    std::vector<HostMemoryLimit> limits;
    HostMemoryLedgers claimed;
    HostMemoryLedgers wanted;
    HostMemoryLedgers cached;
  };

  struct Level {
    std::size_t shortfall = 0;
    std::size_t surplus = unlimited;
  };

  /// Under the lock. A limit that was set after the watch began has no ledgers, but counts.
  [[nodiscard]] Level measure() const {
    Level level;
    for (const HostMemoryLimit& now : host_memory_limits()) {
      std::size_t needed = now.low_mark();
      for (std::size_t i = 0; i < watch_->limits.size(); ++i) {
        if (watch_->limits[i].file != now.file) continue;
        needed += watch_->claimed.total(i) + watch_->wanted.total(i);
      }
      level.shortfall = std::max(level.shortfall, excess(needed, now.available));
      level.surplus = std::min(level.surplus, excess(now.available, needed));
    }
    return level;
  }

  void run() noexcept {
    std::unique_lock lock{mutex_};
    for (Interval rest = shortest_interval;;) {
      changed_.wait(lock, [&] { return is_closing_ || watch_; });
      if (changed_.wait_for(lock, rest, [&] { return is_closing_; })) return;
      const Process::ExitGuard guard;
      if (Process::exiting()) return;
      try {
        rest = look(lock);
      } catch (const std::exception&) {  // Out of memory, or exit has begun. It looks again.
        if (!lock.owns_lock()) lock.lock();
        rest = longest_interval;
      }
    }
  }

  /// Returns the time until the next look. It gives up the lock while it calls the cache.
  Interval look(std::unique_lock<std::mutex>& lock) {
    Level level = measure();
    if (level.shortfall != 0) {
      lock.unlock();
      cache_.settle();
      lock.lock();
      level = measure();
    }
    const std::size_t step = std::min(level.shortfall, largest_step);
    added_ = 0;
    lock.unlock();
    const bool is_exhausted = step != 0 && cache_.shrink(step) < step;
    const std::size_t size = cache_.size();
    lock.lock();
    if (step != 0) level = measure();

    // What is left of an exhausted cache is in use, and nobody should wait for it.
    watch_->cached.set_own((is_exhausted ? 0 : size) + added_);
    if (size + added_ == 0) watch_.reset();
    if (level.shortfall != 0 && !is_exhausted) return Interval::zero();
    const Interval until_short{static_cast<Interval::rep>(level.surplus / fastest_growth)};
    return std::clamp(until_short, shortest_interval, longest_interval);
  }

  const HostMemoryTopics& topics_;
  HostMemoryCache& cache_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Watch> watch_;  // Only the thread ends it.
  std::size_t added_ = 0;       // Since the thread last began to ask the cache for its size.
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace vmm::detail
