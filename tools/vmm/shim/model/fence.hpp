#pragma once

#include "shim/model/scopes.hpp"

namespace vmm::run {

/// A point in the work of a stream. It must be destroyed before the stream's context.
class Fence {
 public:
  /// It is passed until it is moved.
  explicit Fence(CUstream stream) : context_(context_of(stream)) {
    const ContextScope scope{context_};
    check(REAL(cuEventCreate)(&event_, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
  }
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  ~Fence() { REAL(cuEventDestroy)(event_); }

  [[nodiscard]] CUcontext context() const noexcept { return context_; }

  void move_to_end_of(CUstream stream) {
    check(REAL(cuEventRecord)(event_, stream), "cuEventRecord");
  }

  /// After a fault it is, since nothing runs any more.
  [[nodiscard]] bool is_passed() const {
    const RelaxedCaptureScope relaxed;
    return REAL(cuEventQuery)(event_) != CUDA_ERROR_NOT_READY;
  }

  void wait() const {
    const RelaxedCaptureScope relaxed;
    REAL(cuEventSynchronize)(event_);
  }

  /// Holds back later work on `stream`.
  void block(CUstream stream) const {
    check(REAL(cuStreamWaitEvent)(stream, event_, 0), "cuStreamWaitEvent");
  }

 private:
  CUcontext context_;
  CUevent event_ = nullptr;
};

}  // namespace vmm::run
