#pragma once

#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "common/system.hpp"

namespace vmm::run {

/// Descriptors that are kept only to be closed, so that a program which has used up all the others
/// can still answer requests and ask for room. It is thread-safe.
class SpareDescriptors {
 public:
  /// Replaces those that were used, as far as it can.
  static void refill() noexcept {
    for (std::atomic<int>& spare : spares) {
      if (spare != none) continue;
      const int fd = ::eventfd(0, EFD_CLOEXEC);
      if (int expected = none; fd >= 0 && !spare.compare_exchange_strong(expected, fd)) ::close(fd);
    }
  }

  /// Returns the result of a system call that makes a descriptor.
  template <class Open>
  [[nodiscard]] static int open(Open call) {
    int result = call();
    for (std::atomic<int>& spare : spares) {
      if (result >= 0 || errno != EMFILE) break;
      if (const int fd = spare.exchange(none); fd != none) {
        ::close(fd);
        result = call();
      }
    }
    return result;
  }

 private:
  static constexpr int none = -1;
  static inline std::array<std::atomic<int>, 4> spares{none, none, none, none};
};

}  // namespace vmm::run
