#pragma once

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "common/system.hpp"
#include "shim/change_counter.hpp"

namespace vmm::run {

/// What a call of the driver needs. Each includes those before it.
enum class Need : std::uint8_t {
  nothing,
  context,   ///< It asks or tidies up, and is no sign of use.
  progress,  ///< It waits for the device, which is a sign of use.
  memory,
};

/// Every call of the driver passes through it, and a sleep closes it. Passing an open gate writes
/// only to memory of the calling thread's own, and needs no memory barrier: a framework makes
/// several calls for each kernel. A process has one gate at a time.
class Gate {
  struct Thread;

 public:
  /// One call. If it is false the call must not be made yet.
  class Pass {
   public:
    Pass(Gate& gate, Need need) : thread_(gate.this_thread()), outer_(thread_.need.load(relaxed)) {
      if (need <= outer_) return;  // The call around it has been let through.
      // The order of these two, and of the two in `close`, is what makes one side see the other.
      thread_.need.store(need, relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      is_allowed_ = need <= gate.allowed_.load(std::memory_order_acquire) ||
                    need <= thread_.admitted.exchange(Need::nothing);
      is_use_ = need >= Need::progress;
    }
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    [[gnu::always_inline]] ~Pass() {
      if (is_use_ && is_allowed_) thread_.last_use.store(now(), relaxed);
      thread_.need.store(outer_, std::memory_order_release);
    }

    explicit operator bool() const noexcept { return is_allowed_; }

   private:
    Thread& thread_;
    Need outer_;
    bool is_allowed_ = true;
    bool is_use_ = false;
  };

  /// Says that this thread has a call which the gate has refused.
  class Waiter {
   public:
    Waiter(Gate& gate, Need need)
        : gate_(gate),
          thread_(gate.this_thread()),
          need_(need),
          outer_(thread_.awaited.exchange(need)) {}
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter() { thread_.awaited = outer_; }

    [[nodiscard]] bool may_pass() const noexcept {
      return need_ <= gate_.allowed_ || need_ <= thread_.admitted || need_ <= thread_.need;
    }

   private:
    const Gate& gate_;
    Thread& thread_;
    Need need_;
    Need outer_;
  };

  /// Some calls in flight. Each is known by its thread, and the end of that thread's last use.
  class Calls {
   public:
    [[nodiscard]] bool have_ended() const {
      return std::ranges::all_of(calls_, [](const auto& call) {
        return call.first->need == Need::nothing || call.first->last_use.load() != call.second;
      });
    }

   private:
    friend Gate;
    std::vector<std::pair<const Thread*, Time>> calls_;
  };

  Gate() {
    errno = ::pthread_key_create(
        &key_, [](void* /*own*/) { std::exchange(own_thread, nullptr)->is_taken = false; });
    if (errno != 0) checked(-1, "pthread_key_create");
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() {
    ::pthread_key_delete(key_);
    own_thread = nullptr;
  }

  /// If so, making a `Pass` cannot throw.
  [[nodiscard]] static bool knows_this_thread() noexcept { return own_thread != nullptr; }

  [[nodiscard]] static bool is_this_thread_inside() noexcept {
    return own_thread != nullptr && own_thread->need != Need::nothing;
  }

  /// It advances whenever a waiter may be able to pass, or to take the lock.
  [[nodiscard]] ChangeCounter& changes() noexcept { return changes_; }

  // The lock is for a sleep or a wake. Any thread can unlock it.
  [[nodiscard]] bool try_lock() noexcept { return !is_locked_.exchange(true); }
  [[nodiscard]] bool is_locked() const noexcept { return is_locked_; }
  void unlock() noexcept {
    is_locked_ = false;
    changes_.advance();
  }

  // The next four need the lock.

  /// Allows the calls that need no more than that.
  void open(Need allowed) noexcept {
    allowed_ = allowed;
    const std::lock_guard lock{mutex_};
    for (Thread& thread : threads_) thread.admitted = Need::nothing;
    changes_.advance();
  }

  /// Refuses all calls from now on. Some may still be in flight.
  void close() {
    membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    allowed_ = Need::nothing;
    membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);  // It runs a barrier on every thread.
  }

  /// Lets each waiter that needs no more than `most` make its one call. False if there is none.
  bool admit_waiters(Need most) {
    const std::lock_guard lock{mutex_};
    bool has_admitted = false;
    for (Thread& thread : threads_) {
      const Need need = thread.awaited;
      if (need == Need::nothing || need > most) continue;
      thread.admitted = need;
      has_admitted = true;
    }
    if (has_admitted) changes_.advance();
    return has_admitted;
  }

  /// Whether no call is in flight or admitted. At a closed gate it then stays so.
  [[nodiscard]] bool is_empty() const {
    const std::lock_guard lock{mutex_};
    // A pass sets the need before it uses up the admission, so they are read the other way round.
    return std::ranges::all_of(threads_, [](const Thread& thread) {
      return thread.admitted == Need::nothing && thread.need == Need::nothing;
    });
  }

  [[nodiscard]] Calls calls_in_flight() const {
    const std::lock_guard lock{mutex_};
    Calls calls;
    for (const Thread& thread : threads_) {
      if (thread.need != Need::nothing) calls.calls_.emplace_back(&thread, thread.last_use.load());
    }
    return calls;
  }

  void note_use() { this_thread().last_use.store(now(), relaxed); }

  /// The present time while a use is in flight.
  [[nodiscard]] Time last_use() const {
    if (greatest_need() >= Need::progress) return now();
    const std::lock_guard lock{mutex_};
    Time latest = made_at_;
    for (const Thread& thread : threads_) latest = std::max(latest, thread.last_use.load(relaxed));
    return latest;
  }

 private:
  static constexpr auto relaxed = std::memory_order_relaxed;

  struct alignas(64) Thread {
    std::atomic<Need> need = Need::nothing;
    std::atomic<Need> awaited = Need::nothing;
    std::atomic<Need> admitted = Need::nothing;
    std::atomic<Time> last_use = Time{};
    std::atomic<bool> is_taken = false;
  };

  static void membarrier(int command) {
    checked(static_cast<int>(::syscall(SYS_membarrier, command, 0, 0)), "membarrier");
  }

  Thread& this_thread() { return own_thread != nullptr ? *own_thread : add_this_thread(); }

  [[gnu::noinline]] Thread& add_this_thread() {
    const std::lock_guard lock{mutex_};
    const auto spare = std::ranges::find_if(threads_, [](const Thread& t) { return !t.is_taken; });
    Thread& thread = spare != threads_.end() ? *spare : threads_.emplace_back();
    thread.is_taken = true;
    ::pthread_setspecific(key_, &thread);
    own_thread = &thread;
    return thread;
  }

  [[nodiscard]] Need greatest_need() const {
    const std::lock_guard lock{mutex_};
    Need greatest = Need::nothing;
    for (const Thread& thread : threads_) greatest = std::max(greatest, thread.need.load());
    return greatest;
  }

  [[gnu::tls_model("initial-exec")]] static inline thread_local Thread* own_thread = nullptr;

  std::atomic<Need> allowed_ = Need::memory;
  std::atomic<bool> is_locked_ = false;
  ChangeCounter changes_;
  const Time made_at_ = now();
  pthread_key_t key_{};
  mutable std::mutex mutex_;
  std::deque<Thread> threads_;
};

}  // namespace vmm::run
