#pragma once

#include <link.h>
#include <pthread.h>
#include <unwind.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>

namespace vmm::detail {

/// A handler of SIGSEGV for the faults inside one shared library. Other faults go to the handler
/// that was there before. The caller keeps `catch_in` and `stop_catching` from running at once.
class LibraryFaults {
 public:
  /// It runs on the faulting thread. True means that the instruction is to be tried again.
  using Repair = bool (*)() noexcept;

  /// `code` is any function of the library.
  static void catch_in(const void* code, Repair repair) noexcept {
    ::dl_iterate_phdr(note_segment_of, const_cast<void*>(code));
    current_repair = repair;
    if (is_installed()) return;
    struct sigaction action{};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
    ::sigaction(SIGSEGV, &action, &previous_action);
  }

  static void stop_catching() noexcept {
    if (is_installed()) ::sigaction(SIGSEGV, &previous_action, nullptr);
  }

  /// Interrupts a thread, which then counts in `times_found_inside` whether it is in a call of the
  /// library. It must not block SIGSEGV.
  static void sample(pthread_t thread) noexcept {
    if (is_installed()) ::pthread_sigqueue(thread, SIGSEGV, {.sival_ptr = &times_inside});
  }

  /// In the latest samples, without a break.
  [[nodiscard]] static int times_found_inside() noexcept { return times_inside; }

 private:
  static bool is_installed() noexcept {
    struct sigaction current{};
    return ::sigaction(SIGSEGV, nullptr, &current) == 0 && current.sa_sigaction == handle;
  }

  static int note_segment_of(dl_phdr_info* library, std::size_t /*size*/, void* code) noexcept {
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      const std::uintptr_t begin = library->dlpi_addr + segment.p_vaddr;
      const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(code) - begin;
      if (segment.p_type != PT_LOAD || offset >= segment.p_memsz) continue;
      code_begin = begin;
      code_size = segment.p_memsz;
      return 1;
    }
    return 0;
  }

  static bool is_this_thread_inside() noexcept {
    const auto check_frame = [](_Unwind_Context* frame, void* is_found) {
      if (_Unwind_GetIP(frame) - code_begin >= code_size) return _URC_NO_REASON;
      *static_cast<bool*>(is_found) = true;
      return _URC_END_OF_STACK;
    };
    bool is_found = false;
    _Unwind_Backtrace(check_frame, &is_found);
    return is_found;
  }

  /// By `kill` or the like, and not by a fault.
  static bool is_sent(const siginfo_t& info) noexcept { return info.si_code <= 0; }

  static void handle(int signal, siginfo_t* info, void* context) {
    const int saved_errno = errno;
    if (info->si_code == SI_QUEUE && info->si_value.sival_ptr == &times_inside) {
      times_inside = is_this_thread_inside() ? times_inside + 1 : 0;
    } else if (is_sent(*info) || !is_this_thread_inside() || !current_repair.load()()) {
      pass_on(signal, info, context);
    }
    errno = saved_errno;
  }

  static void pass_on(int signal, siginfo_t* info, void* context) {
    if (previous_action.sa_handler == SIG_DFL || previous_action.sa_handler == SIG_IGN) {
      // A faulting instruction runs again, but a signal that was sent has to be sent again.
      ::sigaction(signal, &previous_action, nullptr);
      if (is_sent(*info)) static_cast<void>(::raise(signal));
      return;
    }
    if ((static_cast<unsigned>(previous_action.sa_flags) & SA_RESETHAND) != 0) {
      static_cast<void>(std::signal(signal, SIG_DFL));
    }
    if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
      previous_action.sa_sigaction(signal, info, context);
    } else {
      previous_action.sa_handler(signal);
    }
  }

  static inline struct sigaction previous_action{};
  static inline std::atomic<Repair> current_repair{nullptr};
  static inline std::atomic<std::uintptr_t> code_begin{0};
  static inline std::atomic<std::size_t> code_size{0};
  static inline std::atomic<int> times_inside{0};
};

}  // namespace vmm::detail
