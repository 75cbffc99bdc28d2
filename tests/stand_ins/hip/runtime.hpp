#pragma once

// What all of the stand-in's entry points share.

#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <functional>
#include <mutex>
#include <string>

#include "stand_ins/hip/controls.hpp"
#include "stand_ins/hip/profile.hpp"
#include "stand_ins/immortal.hpp"

namespace vmm::stand_in {

struct Thread {
  int device = 0;
  hipError_t last_error = hipSuccess;
  hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
  bool runs_stream_work = false;
};

Thread& this_thread();
Controls& controls();

/// Guards all of the runtime's tables. It is let go for every wait.
using RuntimeLock = std::unique_lock<std::mutex>;

/// Runs the body of an entry point under the lock, and keeps the thread's last error.
hipError_t serve(const char* name, const std::function<void(RuntimeLock&)>& body);

/// Ends the entry point with `code`.
[[noreturn]] void refuse(hipError_t code);

inline void require(bool condition, hipError_t otherwise = hipErrorInvalidValue) {
  if (!condition) refuse(otherwise);
}

/// For what crashes the real runtime or corrupts its state: says why, and aborts.
[[noreturn]] void crash(const std::string& reason);

inline bool is_device(int ordinal) { return ordinal >= 0 && ordinal < device_count; }
inline bool are_peers(int one, int other) { return one + other == 1; }

/// Counts one call against a field of `Controls`, and returns whether this is the one to fail.
bool is_doomed(std::atomic<int>& countdown);

/// Counts against a device's memory for as long as it lives. Make and destroy it under the lock.
class DeviceCharge {
 public:
  DeviceCharge(int device, std::size_t size);
  DeviceCharge(const DeviceCharge&) = delete;
  DeviceCharge& operator=(const DeviceCharge&) = delete;
  ~DeviceCharge();

 private:
  int device_;
  std::size_t size_;
};

}  // namespace vmm::stand_in
