#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <utility>

#include "shim/signals.hpp"

namespace vmm::run {

/// Notices SIGINT and SIGTERM while a call waits. Many handlers, such as Python's, only set a flag,
/// on which the program acts once its main thread's call has returned, or that of the thread for
/// which the main one waits. Any thread can get the signal, so for as long as one of these lives a
/// wrapper stands before the program's handlers.
///
/// SIGTERM ends only a wait of the main thread. A server that handles it may want its other threads
/// to finish their requests.
///
/// It takes no lock, since a signal handler may fork.
class InterruptWatch {
 public:
  InterruptWatch() noexcept {
    ++watches;
    wrap_handlers();
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch() {
    if (--watches != 0) return;
    unwrap_handlers();
    if (watches != 0) wrap_handlers();  // A new one may have found the wrappers still there.
  }

  /// Whether the wait should end. Further signals do not put that off.
  [[nodiscard]] bool is_interrupted() noexcept {
    const auto note = [&](Time signal) {
      if (start_ < signal + retry_time) end_ = std::min(end_, signal + grace_time);
    };
    note(last_interrupt);
    if (is_main_thread_) note(last_termination);
    return now() > end_;
  }

 private:
  using Handler = void (*)(int, siginfo_t*, void*);

  static constexpr std::array signals{SIGINT, SIGTERM};
  static constexpr std::size_t wrapper_count = 8;
  /// For room that is on its way.
  static constexpr Duration grace_time = std::chrono::milliseconds{500};
  /// An allocator tries again before it returns to the program, so such a wait must end too.
  static constexpr Duration retry_time = std::chrono::milliseconds{1500};

  /// A handler that takes one argument does not see the other two.
  template <std::size_t Number>
  static void wrapper(int signal, siginfo_t* info, void* context) {
    (signal == SIGINT ? last_interrupt : last_termination) = now();
    originals[Number].load()(signal, info, context);
  }

  /// Each stands for one handler for good, since the program may save it and call it later.
  static Handler wrapper_at(std::size_t number) noexcept {
    constexpr auto wrappers = []<std::size_t... Numbers>(std::index_sequence<Numbers...>) {
      return std::array<Handler, wrapper_count>{wrapper<Numbers>...};
    }(std::make_index_sequence<wrapper_count>{});
    return wrappers[number];
  }

  /// Null if `handler` is a wrapper, or if none is left.
  static Handler wrapper_for(Handler handler) noexcept {
    for (std::size_t i = 0; i < wrapper_count && wrapper_at(i) != handler; ++i) {
      Handler original = nullptr;
      if (originals[i].compare_exchange_strong(original, handler) || original == handler)
        return wrapper_at(i);
    }
    return nullptr;
  }

  static void wrap_handlers() noexcept {
    for (const int signal : signals) {
      struct sigaction action{};
      if (::sigaction(signal, nullptr, &action) != 0 || !has_handler(action)) continue;
      if (const Handler wrapper = wrapper_for(action.sa_sigaction))
        replace(signal, action.sa_sigaction, wrapper);
    }
  }

  static void unwrap_handlers() noexcept {
    for (const int signal : signals) {
      for (std::size_t i = 0; i < wrapper_count && originals[i] != nullptr; ++i)
        replace(signal, wrapper_at(i), originals[i]);
    }
  }

  /// If the program has set another handler meanwhile, that stays.
  static void replace(int signal, Handler expected, Handler wanted) noexcept {
    struct sigaction action{};
    struct sigaction found{};
    if (::sigaction(signal, nullptr, &action) != 0 || action.sa_sigaction != expected) return;
    action.sa_sigaction = wanted;
    if (::sigaction(signal, &action, &found) == 0 && found.sa_sigaction != expected)
      ::sigaction(signal, &found, nullptr);
  }

  static inline std::array<std::atomic<Handler>, wrapper_count> originals{};
  static inline std::atomic<int> watches = 0;
  static inline std::atomic<Time> last_interrupt{-forever};
  static inline std::atomic<Time> last_termination{-forever};

  const bool is_main_thread_ = ::syscall(SYS_gettid) == ::getpid();
  const Time start_ = now();
  Time end_ = forever;
};

}  // namespace vmm::run
