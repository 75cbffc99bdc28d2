#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace vmm::run {

/// Lets threads wait for a change. Unlike a condition variable, it has no lock or list of waiters,
/// so a signal handler can use it, or call `exit`, on a thread that is waiting.
class ChangeCounter {
 public:
  /// Read it before looking at what may change.
  [[nodiscard]] std::uint32_t value() const noexcept { return value_; }

  void advance() noexcept {
    ++value_;
    ::syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
  }

  /// It also returns after a signal handler has run.
  void wait(std::uint32_t seen,
            std::chrono::nanoseconds longest = std::chrono::milliseconds{20}) const noexcept {
    constexpr std::chrono::seconds second{1};
    const timespec most{.tv_sec = longest / second, .tv_nsec = (longest % second).count()};
    ::syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, &most, nullptr, 0);
  }

 private:
  std::atomic<std::uint32_t> value_ = 0;
};

}  // namespace vmm::run
