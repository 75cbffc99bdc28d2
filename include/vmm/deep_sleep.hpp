#pragma once

#include <cstddef>
#include <string>

#include "vmm/backend/backend.hpp"
#include "vmm/error.hpp"

namespace vmm {

/// Gives back all of the process's device memory, on every GPU and with its contexts, through the
/// driver's checkpoint. The driver copies what is not paused to the host, slowly, so pause first.
/// It needs CUDA, driver 570 or later, and `nvidia-smi` on the search path. All is thread-safe.
///
/// Any call of this library that needs the driver ends the sleep first, and so does exit. Until
/// then the program must not call CUDA or NVML: most calls wait until the sleep has ended.
template <Backend B>
class DeepSleep {
 public:
  static constexpr bool is_supported = requires { typename B::DeepSleep; };

  /// Does nothing in a deep sleep. No thread may be capturing a graph: see `CaptureExclusion`.
  /// After a failure the process goes on with its contexts.
  static void begin() {
    if constexpr (is_supported) {
      B::DeepSleep::begin();
    } else {
      refuse();
    }
  }

  /// Does nothing outside a deep sleep. If a GPU lacks the room, this throws `OutOfMemory`, changes
  /// nothing, and can be tried again.
  static void end() {
    if constexpr (is_supported) B::DeepSleep::end();
  }

  [[nodiscard]] static bool is_asleep() noexcept {
    if constexpr (is_supported) {
      return B::DeepSleep::is_asleep();
    } else {
      return false;
    }
  }

  /// The memory that `end` needs to be free on a GPU. Zero outside a deep sleep.
  [[nodiscard]] static std::size_t needed_bytes([[maybe_unused]] int ordinal) {
    if constexpr (is_supported) {
      return B::DeepSleep::needed_bytes(ordinal);
    } else {
      return 0;
    }
  }

  /// The memory that is free on a GPU. Unlike `Device::memory_info`, it does not end the sleep. It
  /// starts a process to find out.
  [[nodiscard]] static std::size_t free_bytes([[maybe_unused]] int ordinal) {
    if constexpr (is_supported) {
      return B::DeepSleep::free_bytes(ordinal);
    } else {
      refuse();
    }
  }

 private:
  [[noreturn]] static void refuse() {
    detail::fail(Cause::unavailable, std::string("the ") + B::name +
                                         " backend has no deep sleep: only CUDA can give back a "
                                         "context");
  }
};

}  // namespace vmm
