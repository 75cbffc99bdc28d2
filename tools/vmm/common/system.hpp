#pragma once

// Descriptors, errors, time and process ids.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <string>
#include <system_error>
#include <utility>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::run {

using Duration = std::chrono::nanoseconds;
/// Since the machine started, so that processes can compare theirs.
using Time = std::chrono::nanoseconds;

/// Longer than any process lives, and safe to add to a time.
inline constexpr Duration forever = std::chrono::years{100};

/// A wait that is held up for this long says why.
inline constexpr Duration silent_wait = std::chrono::seconds{5};

/// Of `now`, on most kernels.
inline constexpr Duration clock_resolution = std::chrono::milliseconds{4};

/// It is good to a few milliseconds, and cheap enough for every call of the driver.
inline Time now() noexcept {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds{time.tv_sec} + Time{time.tv_nsec};
}

/// A process id means something only to processes for which this is the same. Each container has
/// its own. It is 0 without /proc.
inline std::uint64_t own_pid_namespace() noexcept {
  struct stat found{};
  return ::stat("/proc/self/ns/pid", &found) == 0 ? found.st_ino : 0;
}

using detail::address_of;
using detail::excess;

/// A size that would overflow stays as it is, for whoever gets it to refuse.
constexpr std::uint64_t round_up(std::uint64_t size, std::uint64_t unit) noexcept {
  return std::max(size, detail::round_up(size, unit));
}

/// Returns the result of a system call, unless it is negative.
inline int checked(int result, const std::string& what) {
  if (result < 0) throw std::system_error{errno, std::generic_category(), what};
  return result;
}

/// Calls a function when its scope is left.
template <class Function>
class AtEnd {
 public:
  explicit AtEnd(Function function) : function_(std::move(function)) {}
  AtEnd(const AtEnd&) = delete;
  AtEnd& operator=(const AtEnd&) = delete;
  ~AtEnd() { function_(); }

 private:
  Function function_;
};

using Descriptor = detail::FileDescriptor;

}  // namespace vmm::run
