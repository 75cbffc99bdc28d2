#pragma once

#include <atomic>
#include <csignal>

namespace vmm::torch {

/// Notices SIGINT without the GIL, by standing before the program's handler for as long as it
/// lives. It is for the main thread, since only that can have Python replace the handler.
class InterruptWatch {
 public:
  InterruptWatch() noexcept {
    has_come = false;
    ::sigaction(SIGINT, nullptr, &original);
    if (original.sa_handler == SIG_DFL || original.sa_handler == SIG_IGN) return;
    struct sigaction wrapped = original;
    wrapped.sa_sigaction = note_and_pass_on;
    ::sigaction(SIGINT, &wrapped, nullptr);
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch() { ::sigaction(SIGINT, &original, nullptr); }

  [[nodiscard]] static bool is_interrupted() noexcept { return has_come; }

 private:
  /// A handler that takes one argument does not see the other two.
  static void note_and_pass_on(int signal, siginfo_t* info, void* context) {
    has_come = true;
    original.sa_sigaction(signal, info, context);
  }

  static inline struct sigaction original = {};
  static inline std::atomic<bool> has_come = false;
};

}  // namespace vmm::torch
