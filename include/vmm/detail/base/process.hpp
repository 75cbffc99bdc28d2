#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <utility>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

/// Knows when a driver must be left alone: in a forked child, and once the process is exiting.
class Process {
 public:
  /// Tells a process from its forked child. It points to the counter that it was read from, since
  /// each shared library may have one of its own.
  struct Generation {
    const std::atomic<unsigned>* counter;
    unsigned forks;
  };

  /// A backend calls this once its driver is up, so that the exit flag is raised before the
  /// driver's own exit handlers run.
  static void watch_exit() {
    static_cast<void>(std::atexit([] {
      exit_begun = true;
      wait_for_background_work();
    }));
  }

  /// Waits until no thread has an `ExitGuard`. It is bounded, because a guarded thread may be
  /// waiting for a kernel that never ends.
  static void wait_for_background_work() noexcept {
    ++waiters;
    for (int ms = 0; exit_guards != 0 && ms < 5000; ++ms) ::usleep(1000);
    --waiters;
  }

  [[nodiscard]] static bool is_background_work_awaited() noexcept { return waiters != 0; }

  [[nodiscard]] static bool exiting() noexcept { return exit_begun; }

  [[nodiscard]] static Generation generation() noexcept {
    [[maybe_unused]] static const int watching = ::pthread_atfork(nullptr, nullptr, [] {
      ++forks;
      exit_guards = 0;
    });
    return {&forks, forks.load(std::memory_order_relaxed)};
  }

  /// Whether `earlier`, which `generation` gave, is this process's.
  [[nodiscard]] static bool is(Generation earlier) noexcept {
    return earlier.forks == earlier.counter->load(std::memory_order_relaxed);
  }

  /// Held by a background thread while it may be inside the driver. Exit waits for it.
  class ExitGuard {
   public:
    ExitGuard() noexcept { ++exit_guards; }
    ExitGuard(const ExitGuard&) = delete;
    ExitGuard& operator=(const ExitGuard&) = delete;
    ~ExitGuard() { --exit_guards; }
  };

 private:
  static inline std::atomic<bool> exit_begun{false};
  static inline std::atomic<unsigned> forks{0};
  static inline std::atomic<int> exit_guards{0};
  static inline std::atomic<int> waiters{0};
};

/// `make_shared` for an object with threads or locks. A forked child has neither the threads nor
/// the locks' holders, so it abandons the object instead of destroying it.
template <class T, class... Args>
std::shared_ptr<T> make_process_local(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [home = Process::generation()](T* object) {
            if (Process::is(home)) delete object;
          }};
}

}  // namespace vmm::detail
