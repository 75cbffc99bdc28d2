#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace vmm::detail {

/// For a lock under which clean-up can fail. Destructors deep inside a call report such failures to
/// the user's handler, and cannot know what their callers hold. So each thread counts its locks,
/// and the last unlock makes the calls that were deferred.
class Mutex {
 public:
  void lock() {
    mutex_.lock();
    ++held;
  }

  [[nodiscard]] bool try_lock() noexcept {
    if (!mutex_.try_lock()) return false;
    ++held;
    return true;
  }

  void unlock() noexcept {
    mutex_.unlock();
    if (--held == 0 && deferred != nullptr) run_deferred_calls();
  }

  /// Needs this mutex held.
  template <class ConditionVariable, class Predicate>
  void wait(ConditionVariable& changed, Predicate until) {
    while (!until()) {
      std::unique_lock borrowed{mutex_, std::adopt_lock};
      changed.wait(borrowed);
      borrowed.release();
    }
  }

  /// Makes a call that cannot throw, as soon as this thread holds no `Mutex`.
  template <class Call>
  static void when_unlocked(Call call) {
    if (held == 0) return call();
    DeferredCall** end = &deferred;
    while (*end != nullptr) end = &(*end)->next;
    *end = new DeferredCall{std::move(call)};
  }

 private:
  struct DeferredCall {
    std::function<void()> call;
    DeferredCall* next = nullptr;
  };

  [[gnu::cold, gnu::noinline]] static void run_deferred_calls() noexcept {
    for (DeferredCall* rest = std::exchange(deferred, nullptr); rest != nullptr;) {
      const std::unique_ptr<DeferredCall> first{std::exchange(rest, rest->next)};
      first->call();
    }
  }

  // These have no destructors, because static owners lock after the main thread's have run.
  static inline thread_local int held = 0;
  static inline thread_local DeferredCall* deferred = nullptr;

  std::mutex mutex_;
};

using Lock = std::unique_lock<Mutex>;

/// Gives up a lock for a scope: for driver calls, waits and users' code.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

}  // namespace vmm::detail
