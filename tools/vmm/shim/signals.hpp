#pragma once

// A signal handler may call `exit`, and exit handlers call the driver. So a handler must not run on
// a thread that holds a lock of the shim's or of libvmm's for more than an instant.

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include "common/system.hpp"
#include "shim/change_counter.hpp"

namespace vmm::run {

/// Starts a detached thread that gets none of the program's signals.
template <class Body>
void start_detached_thread(Body body) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const AtEnd restore{[&] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }};
  std::thread{std::move(body)}.detach();
}

inline bool has_handler(const struct sigaction& action) noexcept {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

/// A signal handler has forked, and this is the child. It has none of the shim's threads.
struct ForkedInHandler {};

/// Keeps the program's signal handlers from running on this thread, except inside `allow`. Signals
/// that end or stop the process are not delayed. It also defers `pthread_cancel`, which cannot
/// unwind through the shim.
class DeferredSignals {
 public:
  DeferredSignals() noexcept {
    constexpr std::array faults{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    ::sigemptyset(&handled_);
    for (int signal = 1; signal < NSIG; ++signal) {
      struct sigaction action{};
      const bool is_handled = ::sigaction(signal, nullptr, &action) == 0 && has_handler(action);
      if (is_handled && std::ranges::count(faults, signal) == 0) ::sigaddset(&handled_, signal);
    }
    ::pthread_sigmask(SIG_BLOCK, &handled_, &before_);
    ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    ::pthread_setcancelstate(cancel_state_, nullptr);
    ::pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

  /// Lets handlers run before and during `wait`. It can throw `ForkedInHandler`.
  template <class Wait>
  void allow(const Wait& wait) const {
    ::pthread_sigmask(SIG_SETMASK, &before_, nullptr);
    const AtEnd defer{[&] { ::pthread_sigmask(SIG_BLOCK, &handled_, nullptr); }};
    if (::getpid() == pid_) wait();
    if (::getpid() != pid_) throw ForkedInHandler{};
  }

 private:
  const pid_t pid_ = ::getpid();
  sigset_t handled_{};
  sigset_t before_{};
  int cancel_state_ = PTHREAD_CANCEL_ENABLE;
};

/// Waits for `work` with the signal handlers allowed, and throws what that throws. If no thread can
/// be started, it runs on this one.
inline void run_on_own_thread(const DeferredSignals& signals, const std::function<void()>& work) {
  struct Outcome {
    ChangeCounter ends;
    std::exception_ptr error;
  };
  std::shared_ptr<Outcome> outcome;
  try {
    outcome = std::make_shared<Outcome>();
    start_detached_thread([&work, outcome] {
      try {
        work();
      } catch (...) {
        outcome->error = std::current_exception();
      }
      outcome->ends.advance();
    });
  } catch (const std::exception&) {
    return work();
  }
  while (outcome->ends.value() == 0) signals.allow([&] { outcome->ends.wait(0); });
  if (outcome->error) std::rethrow_exception(outcome->error);
}

}  // namespace vmm::run
