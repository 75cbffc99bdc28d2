#pragma once

#include <cstddef>

#include "shim/model/scopes.hpp"
#include "vmm/backend/cuda.hpp"

namespace vmm::run {

/// A stream of the shim's own, which does not wait for any other. It must be destroyed before its
/// context.
class SideStream {
 public:
  /// Throws `Shortage` on a device that is nearly full, for the reason that
  /// `Cuda::create_stream` gives.
  explicit SideStream(CUcontext context) {
    const ContextScope scope{context};
    std::size_t free = 0;
    std::size_t total = 0;
    check(REAL(cuMemGetInfo)(&free, &total), "cuMemGetInfo");
    if (free < Cuda::stream_bytes) throw Shortage{current_device(), Cuda::stream_bytes};
    check(REAL(cuStreamCreate)(&stream_, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream() { REAL(cuStreamDestroy)(stream_); }

  [[nodiscard]] CUstream get() const noexcept { return stream_; }

  void wait() const {
    const RelaxedCaptureScope relaxed;
    check(REAL(cuStreamSynchronize)(stream_), "cuStreamSynchronize");
  }

 private:
  CUstream stream_ = nullptr;
};

}  // namespace vmm::run
