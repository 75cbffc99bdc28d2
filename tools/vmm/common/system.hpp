#pragma once

// Descriptors, errors and time.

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

/// It is good to a few milliseconds, and cheap enough for every call of the driver.
inline Time now() noexcept {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds{time.tv_sec} + Time{time.tv_nsec};
}

using detail::excess;

/// A size that would overflow stays as it is, for whoever gets it to refuse.
constexpr std::uint64_t round_up(std::uint64_t size, std::uint64_t unit) noexcept {
  return std::max(size, (size + unit - 1) / unit * unit);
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
