#pragma once

#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// Makes a device's primary context current for a scope. The shim's own threads have no context,
/// and a program's thread needs none to map memory.
class PrimaryContextScope {
 public:
  explicit PrimaryContextScope(int device) : device_(device) {
    CUcontext context = nullptr;
    check(REAL(cuDevicePrimaryCtxRetain)(&context, device), "cuDevicePrimaryCtxRetain");
    const CUresult result = REAL(cuCtxPushCurrent)(context);
    if (result != CUDA_SUCCESS) REAL(cuDevicePrimaryCtxRelease)(device);
    check(result, "cuCtxPushCurrent");
  }
  PrimaryContextScope(const PrimaryContextScope&) = delete;
  PrimaryContextScope& operator=(const PrimaryContextScope&) = delete;
  ~PrimaryContextScope() {
    REAL(cuCtxPopCurrent)(nullptr);
    REAL(cuDevicePrimaryCtxRelease)(device_);
  }

 private:
  int device_;
};

/// The contexts that the program has made beside the primary ones, and the captures in progress.
class Contexts {
 public:
  void add(CUcontext context) {
    const std::lock_guard lock{mutex_};
    own_.insert(context);
  }

  void remove(CUcontext context) {
    const std::lock_guard lock{mutex_};
    own_.erase(context);
  }

  /// The current context, or null if that is a primary one.
  [[nodiscard]] CUcontext current_if_own() const {
    CUcontext context = nullptr;
    REAL(cuCtxGetCurrent)(&context);
    const std::lock_guard lock{mutex_};
    return own_.contains(context) ? context : nullptr;
  }

  [[nodiscard]] std::vector<CUcontext> own() const {
    const std::lock_guard lock{mutex_};
    return {own_.begin(), own_.end()};
  }

  /// Their kernels can use an arena's memory too, and a pause waits only for the primary context.
  void synchronize_own() const {
    std::unique_lock lock{mutex_};
    const std::set<CUcontext> contexts = own_;
    lock.unlock();
    for (CUcontext context : contexts) {
      check(REAL(cuCtxPushCurrent)(context), "cuCtxPushCurrent");
      const CUresult result = REAL(cuCtxSynchronize)();
      REAL(cuCtxPopCurrent)(nullptr);
      check(result, "cuCtxSynchronize");
    }
  }

  [[nodiscard]] static bool is_capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    REAL(cuStreamIsCapturing)(stream, &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  /// For the stream on which a capture has begun or ended.
  void set_capturing(CUstream stream, bool captures) {
    const auto thread =
        stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id{};
    const std::lock_guard lock{mutex_};
    if (captures) {
      captures_.emplace(stream, thread);
    } else {
      captures_.erase({stream, thread});
    }
  }

  /// Waiting for the device would cancel a capture.
  [[nodiscard]] bool has_capture() const {
    const std::lock_guard lock{mutex_};
    return !captures_.empty();
  }

 private:
  mutable std::mutex mutex_;
  std::set<CUcontext> own_;
  std::set<std::pair<CUstream, std::thread::id>> captures_;
};

}  // namespace vmm::run
