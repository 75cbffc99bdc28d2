#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace vmm::detail {

/// For a lock under which clean-up can fail. Destructors deep inside a call report such failures to
/// the user's handler, and cannot know what their callers hold. So each thread counts its locks,
/// and the last unlock makes the calls that were put off.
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
    if (--held == 0 && waiting != nullptr) catch_up();
  }

  /// Needs this mutex held.
  template <class Predicate>
  void wait(std::condition_variable& changed, Predicate until) {
    while (!until()) {
      std::unique_lock lent{mutex_, std::adopt_lock};
      changed.wait(lent);
      lent.release();
    }
  }

  /// Makes a call that cannot throw, as soon as this thread holds no `Mutex`.
  template <class Call>
  static void when_unlocked(Call call) {
    if (held == 0) return call();
    Waiting** end = &waiting;
    while (*end != nullptr) end = &(*end)->next;
    *end = new Waiting{std::move(call)};
  }

 private:
  struct Waiting {
    std::function<void()> call;
    Waiting* next = nullptr;
  };

  [[gnu::cold, gnu::noinline]] static void catch_up() noexcept {
    for (Waiting* rest = std::exchange(waiting, nullptr); rest != nullptr;) {
      const std::unique_ptr<Waiting> first{std::exchange(rest, rest->next)};
      first->call();
    }
  }

  // These have no destructors, because static owners lock after the main thread's have run.
  static inline thread_local int held = 0;
  static inline thread_local Waiting* waiting = nullptr;

  std::mutex mutex_;
};

}  // namespace vmm::detail
