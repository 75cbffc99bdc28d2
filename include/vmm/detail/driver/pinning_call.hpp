#pragma once

#include <chrono>
#include <thread>

namespace vmm::detail {

/// Stands around a driver call that pins or unpins host memory, and lets other threads make their
/// calls in the middle of a long series of those.
///
/// Such a call holds the lock that launches need, and a thread that calls again at once goes ahead
/// of those that are waiting. A loop that pins 4 GiB would thus hold up another thread's launches
/// for about 130 ms. The shortest sleep is enough for a waiting thread to get in.
class PinningCall {
 public:
  PinningCall() noexcept {
    const Clock::time_point now = Clock::now();
    if (now - series().end > longest_gap) {
      series().start = now;
    } else if (now - series().start > longest_series) {
      std::this_thread::sleep_for(std::chrono::microseconds{1});
      series().start = Clock::now();
    }
  }
  PinningCall(const PinningCall&) = delete;
  PinningCall& operator=(const PinningCall&) = delete;
  ~PinningCall() { series().end = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  /// Calls of one thread, with no longer gap between them than `longest_gap`.
  struct Series {
    Clock::time_point start;
    Clock::time_point end;
  };

  static constexpr std::chrono::microseconds longest_gap{200};
  static constexpr std::chrono::microseconds longest_series{1000};

  static Series& series() noexcept {
    thread_local Series of_this_thread;
    return of_this_thread;
  }
};

}  // namespace vmm::detail
