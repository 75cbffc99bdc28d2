#pragma once

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#include "vmm/detail/backend/cuda_checkpoint.hpp"
#include "vmm/detail/backend/cuda_unrestorable_handles.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/library_faults.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// See `DeepSleep`. The driver's checkpoint is of the whole process, so its state is too, like the
/// table of entry points whose calls it guards.
class CudaDeepSleep {
 public:
  /// Stands around every call of the driver. It ends a deep sleep, in which the call would wait for
  /// ever, and keeps one from beginning.
  class Awake {
   public:
    Awake() {
      if (depth == 0) enter();
      ++depth;
    }
    Awake(const Awake&) = delete;
    Awake& operator=(const Awake&) = delete;
    ~Awake() {
      if (--depth == 0) own_counter().fetch_sub(1, std::memory_order_release);
    }

   private:
    static void enter() {
      for (++own_counter(); is_asleep(); ++own_counter()) {
        --own_counter();
        end();
      }
    }

    static inline thread_local int depth = 0;
  };

  static void begin() {
    // Backups that are still being given back would end the sleep at once.
    Process::wait_for_background_work();
    CudaCheckpoint& checkpoint = get_checkpoint();
    if (!Process::is(checkpoint.process)) {
      fail(Cause::invalid_state, "a forked child cannot sleep deeply");
    }
    const Change change;
    if (is_asleep()) return;
    // Each time, so that it runs before the handlers of all that has been loaded by now.
    if (std::atexit(end_at_exit) != 0) throw std::bad_alloc{};
    sleeper = ::getpid();
    ++sleeps;
    for (const Counter& counter : calls) {
      while (counter.count != 0) std::this_thread::sleep_for(std::chrono::microseconds{100});
    }
    try {
      CudaUnrestorableHandles::get().throw_if_any();
      LibraryFaults::catch_in(checkpoint.code_of_driver(), end_after_fault);
      checkpoint.take();
    } catch (...) {
      checkpoint.restore();
      note_end();
      throw;
    }
  }

  static void end() {
    if (!is_asleep()) return;
    const Change change;
    try {
      get_checkpoint().restore();
    } catch (Error& error) {
      add_context(error, "the process is still in a deep sleep");
      throw;
    }
    note_end();
  }

  /// A forked child is not.
  [[nodiscard]] static bool is_asleep() noexcept {
    const pid_t process = sleeper;
    return process != 0 && process == ::getpid();
  }

  [[nodiscard]] static std::size_t needed_bytes(int ordinal) {
    if (!is_asleep()) return 0;
    const std::lock_guard lock{mutex};
    return get_checkpoint().needed_bytes(ordinal);
  }

  [[nodiscard]] static std::size_t free_bytes(int ordinal) {
    return get_checkpoint().free_bytes(ordinal);
  }

 private:
  /// Each has a cache line, so that threads that call the driver do not slow each other.
  struct alignas(64) Counter {
    std::atomic<int> count;
  };

  /// Stands around the beginning or the end of a sleep.
  class Change {
   public:
    Change() { is_on_this_thread = true; }
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change() { is_on_this_thread = false; }

    static inline thread_local bool is_on_this_thread = false;

   private:
    const std::lock_guard<std::mutex> lock_{mutex};
  };

  static std::atomic<int>& own_counter() noexcept {
    thread_local std::atomic<int>* own = nullptr;
    if (own == nullptr) own = &calls[threads++ % calls.size()].count;
    return *own;
  }

  /// It is never destroyed, since exit handlers need it.
  static CudaCheckpoint& get_checkpoint() {
    static auto* const checkpoint = new CudaCheckpoint;
    return *checkpoint;
  }

  static void note_end() noexcept {
    sleeper = 0;
    if (!is_exiting) LibraryFaults::stop_catching();  // Or else a sample may still be on its way.
  }

  /// Waits for room as long as it takes.
  static void end_with_patience() noexcept {
    while (true) {
      try {
        return end();
      } catch (const OutOfMemory&) {
        std::this_thread::sleep_for(retry_interval);
      } catch (const std::exception&) {
        return;
      }
    }
  }

  /// Driver 580 holds back most calls during a checkpoint, but lets queries of work and waits for
  /// it through, and they read memory that it has unmapped. The restore maps that again.
  static bool end_after_fault() noexcept try {
    if (Change::is_on_this_thread) return false;
    thread_local std::size_t last_repaired = 0;
    // Another thread may have ended the sleep since the fault, so the first is always tried again.
    if (std::exchange(last_repaired, sleeps) == sleeps && !is_asleep()) return false;
    std::thread{end_with_patience}.join();  // A signal's stack can be very small.
    return !is_asleep();
  } catch (const std::exception&) {
    return false;
  }

  /// Libraries call the driver in their exit handlers.
  static void end_at_exit() noexcept {
    try {
      if (!is_exiting) end();
    } catch (const std::exception&) {
      is_exiting = true;
      ::on_exit(watch_exit, nullptr);  // It runs next, and is told the exit status.
    }
  }

  /// Without room for the contexts, the first exit handler that calls the driver waits for ever.
  /// The process has asked to end, so this then ends it, with the status that it gave.
  static void watch_exit(int status, void* /*unused*/) noexcept try {
    sigset_t faults{};
    ::sigaddset(&faults, SIGSEGV);
    ::pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
    // The program may have removed the handler as it shut down.
    LibraryFaults::catch_in(get_checkpoint().code_of_driver(), end_after_fault);
    std::thread{end_with_patience}.detach();
    std::thread{[status, exiting_thread = ::pthread_self()] {
      for (; is_asleep(); std::this_thread::sleep_for(retry_interval)) {
        if (LibraryFaults::times_found_inside() >= samples_of_a_wait) end_process(status);
        LibraryFaults::sample(exiting_thread);
      }
    }}.detach();
  } catch (const std::exception&) {
    end_process(status);
  }

  [[noreturn]] static void end_process(int status) noexcept {
    static_cast<void>(std::fflush(nullptr));
    ::_exit(status);
  }

  static constexpr std::chrono::milliseconds retry_interval{500};
  static constexpr int samples_of_a_wait = 3;

  static inline std::atomic<bool> is_exiting{false};  // And there was no room to end the sleep.
  static inline std::atomic<std::size_t> sleeps{0};
  static inline std::mutex mutex;  // Held while a sleep begins or ends.
  static inline std::atomic<pid_t> sleeper{0};
  static inline std::array<Counter, 16> calls{};  // The calls of the driver that are running.
  static inline std::atomic<std::size_t> threads{0};
};

}  // namespace vmm::detail
