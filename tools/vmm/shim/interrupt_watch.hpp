#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <utility>

#include "shim/signals.hpp"

namespace vmm::run {

/// Notices SIGINT and SIGTERM while the main thread waits. Many handlers, such as Python's, only
/// set a flag, on which the program acts once the main thread's call has returned. Any thread can
/// get the signal, so for as long as this lives a wrapper stands before the program's handlers.
class InterruptWatch {
 public:
  /// It does nothing on other threads.
  InterruptWatch() noexcept {
    for (std::size_t i = 0; is_main_thread_ && i < signals.size(); ++i) {
      struct sigaction action{};
      if (::sigaction(signals[i], nullptr, &action) != 0 || !has_handler(action)) continue;
      const Handler wrapper = wrapper_for(action.sa_sigaction);
      if (wrapper != nullptr && replace(signals[i], action.sa_sigaction, wrapper)) {
        replaced_[i] = {action.sa_sigaction, wrapper};
      }
    }
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch() {
    for (std::size_t i = 0; i < signals.size(); ++i) {
      const auto [original, wrapper] = replaced_[i];
      if (wrapper != nullptr) replace(signals[i], wrapper, original);
    }
  }

  /// Whether the wait should end.
  [[nodiscard]] bool is_interrupted() const noexcept {
    const Time signal = last_signal;
    return is_main_thread_ && start_ < signal + retry_time && now() > signal + grace_time;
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
    last_signal = now();
    originals[Number].load()(signal, info, context);
  }

  /// Each wrapper stands for one handler for good, since the program may save it and call it later.
  /// Null if `handler` is a wrapper, or if none is left.
  static Handler wrapper_for(Handler handler) noexcept {
    constexpr auto wrappers = []<std::size_t... Numbers>(std::index_sequence<Numbers...>) {
      return std::array<Handler, wrapper_count>{wrapper<Numbers>...};
    }(std::make_index_sequence<wrapper_count>{});
    for (std::size_t i = 0; i < wrapper_count && wrappers[i] != handler; ++i) {
      if (originals[i] == nullptr) originals[i] = handler;
      if (originals[i] == handler) return wrappers[i];
    }
    return nullptr;
  }

  /// False if the program has set another handler meanwhile, which then stays.
  static bool replace(int signal, Handler expected, Handler wanted) noexcept {
    struct sigaction action{};
    struct sigaction found{};
    if (::sigaction(signal, nullptr, &action) != 0 || action.sa_sigaction != expected) return false;
    action.sa_sigaction = wanted;
    if (::sigaction(signal, &action, &found) != 0) return false;
    if (found.sa_sigaction != expected) ::sigaction(signal, &found, nullptr);
    return found.sa_sigaction == expected;
  }

  static inline std::array<std::atomic<Handler>, wrapper_count> originals{};
  static inline std::atomic<Time> last_signal{-forever};

  const bool is_main_thread_ = ::syscall(SYS_gettid) == ::getpid();
  const Time start_ = now();
  std::array<std::pair<Handler, Handler>, signals.size()> replaced_{};
};

}  // namespace vmm::run
