#pragma once

// All of this needs the driver's lock.

#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "cuda_stand_in/driver/streams.hpp"

struct CUgraphNode_st {
  explicit CUgraphNode_st(vmm::cuda_stand_in::Work captured) : work(std::move(captured)) {}

  vmm::cuda_stand_in::Work work;
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_HOST;
  /// The target and the source of a copy, the target of a fill, or a kernel's parameters.
  std::vector<CUdeviceptr> addresses;
  std::vector<void*> kernel_parameters;  ///< Point to `addresses`, once they have been asked for.
};

/// The nodes run one after another, in the order in which they were captured.
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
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

/// Says what the work is that was just submitted, if the stream has captured it.
void describe_last_node(Stream& stream, CUgraphNodeType type, std::vector<CUdeviceptr> addresses);

/// For calls that a capture cannot record. If the thread's capture mode forbids them, this
/// invalidates the captures in question and refuses.
void require_capture_mode_allows();

/// The same for every capture on a device, in any mode.
void require_no_capture_on(int device);

}  // namespace vmm::cuda_stand_in
