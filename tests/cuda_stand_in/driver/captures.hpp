#pragma once

// All of this needs the driver's lock.

#include <memory>
#include <thread>
#include <vector>

#include "cuda_stand_in/driver/streams.hpp"

/// The nodes run one after another, in the order in which they were captured.
struct CUgraph_st {
  std::vector<vmm::cuda_stand_in::Work> nodes;
};

namespace vmm::cuda_stand_in {

/// A capture in progress, which the streams that take part in it share.
struct Capture {
  const Stream* origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  unsigned long long id = 0;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();
  bool invalidated = false;

  /// Also refuses the call that did it.
  [[noreturn]] void invalidate(CUresult code = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    invalidated = true;
    refuse(code);
  }

  void require_valid() const { require(!invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED); }
};

/// For calls that a capture cannot record. If the thread's capture mode forbids them, this
/// invalidates the captures in question and refuses.
void require_capture_mode_allows();

/// The same for every capture on a device, in any mode.
void require_no_capture_on(int device);

}  // namespace vmm::cuda_stand_in
