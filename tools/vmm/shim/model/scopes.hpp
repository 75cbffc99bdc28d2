#pragma once

// Changes to the calling thread's state in the driver, which last for a scope.

#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// Null if the thread has none.
inline CUcontext current_context() {
  CUcontext context = nullptr;
  REAL(cuCtxGetCurrent)(&context);
  return context;
}

/// Makes a context current. The shim's own threads have none, and many calls of a program need
/// none.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) : is_pushed_(context != current_context()) {
    if (is_pushed_) check(REAL(cuCtxPushCurrent)(context), "cuCtxPushCurrent");
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (is_pushed_) REAL(cuCtxPopCurrent)(&popped);
  }

 private:
  bool is_pushed_;
};

/// In any other mode, the shim's own queries would cancel a capture.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { REAL(cuThreadExchangeStreamCaptureMode)(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { REAL(cuThreadExchangeStreamCaptureMode)(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

inline CUcontext context_of(CUstream stream) {
  CUcontext context = nullptr;
  check(REAL(cuStreamGetCtx)(stream, &context), "cuStreamGetCtx");
  return context;
}

inline int device_of(CUcontext context) {
  const ContextScope scope{context};
  return current_device();
}

inline void synchronize(CUcontext context) {
  const ContextScope scope{context};
  check(REAL(cuCtxSynchronize)(), "cuCtxSynchronize");
}

/// Waits for all streams of a context but those that capture. Only the driver's frees can do that
/// without cancelling the captures.
inline void synchronize_beside_captures(CUcontext context) {
  const ContextScope scope{context};
  const RelaxedCaptureScope relaxed;
  if (CUdeviceptr address = 0; REAL(cuMemAlloc)(&address, 1) == CUDA_SUCCESS)
    return check(REAL(cuMemFree)(address), "cuMemFree");
  void* on_host = nullptr;
  check(REAL(cuMemHostAlloc)(&on_host, 1, 0), "cuMemHostAlloc");
  check(REAL(cuMemFreeHost)(on_host), "cuMemFreeHost");
}

}  // namespace vmm::run
