#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>

#include "common/system.hpp"

namespace vmm::run {

/// Descriptors that are kept only to be closed, so that a program which has used up all the others
/// can still sleep, wake, answer requests and ask for room. It is thread-safe.
class SpareDescriptors {
 public:
  /// If few descriptors are free, it frees some while it lives, for libvmm and the driver to open.
  class Loan {
   public:
    Loan() noexcept {
      ++loans;
      const std::array<Descriptor, lent> trial{make(), make(), make(), make()};
      if (trial.back()) return;
      for (std::size_t i = 0; i < lent; ++i) close_one();
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() {
      --loans;
      refill();
    }
  };

  /// Replaces those that were used, as far as it can.
  static void refill() noexcept {
    for (std::atomic<int>& spare : spares) {
      if (spare != 0 || loans != 0) continue;
      int fd = ::eventfd(0, EFD_CLOEXEC);
      // A program that has closed a standard stream may count on getting that number.
      if (fd >= 0 && fd <= STDERR_FILENO) {
        fd = ::fcntl(Descriptor{fd}.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
      }
      if (int none = 0; fd >= 0 && !spare.compare_exchange_strong(none, fd)) ::close(fd);
    }
  }

  /// Returns the result of a system call that makes a descriptor.
  template <class Open>
  [[nodiscard]] static int open(Open call) {
    int result = call();
    while (result < 0 && errno == EMFILE && close_one()) result = call();
    return result;
  }

 private:
  static constexpr std::size_t lent = 4;

  static Descriptor make() noexcept { return Descriptor{::eventfd(0, EFD_CLOEXEC)}; }

  static bool close_one() noexcept {
    return std::ranges::any_of(spares, [](std::atomic<int>& spare) {
      const int fd = spare.exchange(0);
      return fd != 0 && ::close(fd) == 0;
    });
  }

  static inline std::array<std::atomic<int>, 2 * lent> spares{};  // 0 stands for none.
  static inline std::atomic<int> loans = 0;
};

}  // namespace vmm::run
