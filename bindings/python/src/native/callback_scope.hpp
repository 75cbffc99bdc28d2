#pragma once

#include <atomic>
#include <thread>

#include "common/python.hpp"

namespace vmm::python {

/// Holds the GIL while libvmm calls back, on any thread.
class CallbackScope {
 public:
  CallbackScope() noexcept {
    ++thread_depth;
    ++open_scopes;
    is_open_ = Py_IsInitialized() != 0 || std::this_thread::get_id() == exiting_thread;
    if (!is_open_) return;
    is_on_python_thread_ = PyGILState_GetThisThreadState() != nullptr;
    sleep_if_ended([&] { state_ = PyGILState_Ensure(); });
  }
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope() {
    if (is_open_) sleep_if_ended([&] { PyGILState_Release(state_); });
    --open_scopes;
    --thread_depth;
  }

  /// False, and without the GIL, where exit no longer lets this thread run Python.
  [[nodiscard]] bool is_open() const noexcept { return is_open_; }
  /// False on the thread of a transfer.
  [[nodiscard]] bool is_on_python_thread() const noexcept { return is_on_python_thread_; }

  /// The number of callbacks that this thread is inside.
  static int depth() noexcept { return thread_depth; }

  /// This thread is ending the interpreter, and so can run Python to the last.
  static void exit_begins() noexcept { exiting_thread = std::this_thread::get_id(); }
  static bool any_was_stopped() noexcept {
    return Py_IsInitialized() == 0 && open_scopes > depth();
  }

 private:
  static inline thread_local int thread_depth = 0;
  static inline std::atomic<int> open_scopes{0};
  static inline std::atomic<std::thread::id> exiting_thread;

  bool is_open_ = false;
  bool is_on_python_thread_ = false;
  PyGILState_STATE state_ = PyGILState_UNLOCKED;
};

}  // namespace vmm::python
