#include "cuda_stand_in/driver/captures.hpp"

#include <utility>

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

namespace vmm::cuda_stand_in {
namespace {

void invalidate_captures(const std::function<bool(const Stream&)>& is_affected) {
  bool any = false;
  for (const auto& [handle, stream] : all_streams()) {
    if (!stream->capture || !is_affected(*stream)) continue;
    stream->capture->invalidated = true;
    any = true;
  }
  require(!any, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

}  // namespace

void describe_last_node(Stream& stream, CUgraphNodeType type, std::vector<CUdeviceptr> addresses) {
  if (!stream.capture) return;
  stream.capture->graph->nodes.back().type = type;
  stream.capture->graph->nodes.back().addresses = std::move(addresses);
}

void require_capture_mode_allows() {
  const CUstreamCaptureMode mode = this_thread().capture_mode;
  if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  invalidate_captures([&](const Stream& stream) {
    const Capture& capture = *stream.capture;
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
               : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && mode == capture.mode;
  });
}

void require_no_capture_on(int device) {
  invalidate_captures([&](const Stream& stream) { return stream.device == device; });
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return serve([&] { std::swap(*mode, this_thread().capture_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return serve([&] {
    static unsigned long long last_id = 0;
    require_no_fault();
    Stream& stream = stream_of(handle);
    require(stream.kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
    stream.capture = std::make_shared<Capture>(Capture{&stream, mode, ++last_id});
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return serve([&] {
    *graph = nullptr;
    const std::shared_ptr<Capture> capture = stream_of(handle).capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    require(capture->origin == &stream_of(handle), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    for (const auto& [unused, stream] : all_streams()) {
      if (stream->capture == capture) stream->capture.reset();
    }
    capture->require_valid();
    *graph = capture->graph.release();
  });
}

/// It reports no dependencies.
CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                const CUgraphEdgeData** /*edges*/, std::size_t* dependency_count) {
  return serve([&] {
    const Capture* capture = stream_of(handle).capture.get();
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (capture == nullptr) return;
    *status = capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                   : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = capture->graph.get();
    if (dependency_count != nullptr) *dependency_count = 0;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  return serve([&] {
    require(graph != nullptr);
    *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return serve([&] {
    require(executable != nullptr);
    submit(stream_of(handle), [graph = executable->graph] {
      for (const CUgraphNode_st& node : graph->nodes) node.work();
    });
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve([&] { delete graph; });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve([&] { delete executable; });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
