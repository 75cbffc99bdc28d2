#pragma once

// All of this needs the driver's lock.

#include <cstddef>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "stand_ins/cuda/driver/graph.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {

/// A capture in progress, which the streams that take part in it share.
struct Capture {
  /// By the ids of streams: how many of their nodes something comes after.
  using Progress = std::map<unsigned long long, std::size_t>;

  const Stream* origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  unsigned long long id = 0;
  std::shared_ptr<CUgraph_st> graph;
  bool owns_graph = true;  ///< Until it ends well, unless the program gave it the graph.
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  std::map<unsigned long long, Progress> progress = {};  ///< That of each stream.

  /// Also refuses the call that did it.
  [[noreturn]] void invalidate(CUresult code = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    invalidated = true;
    refuse(code);
  }

  void require_valid() const { require(!invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED); }

  [[nodiscard]] CUgraph_st& valid_graph() const {
    require_valid();
    return *graph;
  }
};

/// Says what the work is that was just submitted, if the stream has captured it.
void describe_last_node(Stream& stream, CUgraphNodeType type, std::vector<CUdeviceptr> addresses);

/// For calls that a capture cannot record. If the thread's capture mode forbids them, this
/// invalidates the captures in question and refuses.
void require_capture_mode_allows();

/// The same for every capture in a context, in any mode.
void require_no_capture_in(const CUctx_st& context);

}  // namespace vmm::cuda_stand_in
