#pragma once

#include <unistd.h>

#include <array>
#include <cstdint>

#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// The driver's checkpoint of this process, which gives back its contexts. While it is taken, any
/// other call of the driver waits. It is for one thread at a time.
class Checkpoint {
 public:
  /// After a failure, call `restore`.
  void take() {
    step("cuCheckpointProcessLock");
    is_locked_ = true;
    step("cuCheckpointProcessCheckpoint");
    is_taken_ = true;
  }

  /// Undoes as much as was done. After a failure it can be tried again.
  void restore() {
    if (is_taken_) step("cuCheckpointProcessRestore");
    is_taken_ = false;
    if (is_locked_) step("cuCheckpointProcessUnlock");
    is_locked_ = false;
  }

 private:
  /// By name, since toolkits before 12.8 do not declare these functions.
  static void step(const char* name) {
    std::array<std::uint64_t, 32> arguments{};  // More than any has. Zero is each one's default.
    void* function = function_in(driver(), name, not_supported);
    check(reinterpret_cast<CUresult (*)(int, void*)>(function)(::getpid(), arguments.data()), name);
  }

  bool is_locked_ = false;
  bool is_taken_ = false;
};

}  // namespace vmm::run
