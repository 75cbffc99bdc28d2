#include "stand_ins/cuda/driver/captures.hpp"

#include <algorithm>
#include <utility>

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

/// Captures into a new graph if `graph` is null.
void begin_capture(Stream& stream, CUstreamCaptureMode mode, CUgraph graph) {
  static unsigned long long last_id = 0;
  require_no_fault();
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
  require(stream.kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
  const bool is_new = graph == nullptr;
  if (is_new) graph = add_graph(std::make_shared<CUgraph_st>());
  stream.capture =
      std::make_shared<Capture>(Capture{&stream, mode, ++last_id, graph_of(graph), is_new});
}

/// Whether the stream that began the capture comes after the nodes of all others.
bool is_joined(Capture& capture) {
  Capture::Progress origin = capture.progress[capture.origin->id];
  return std::ranges::all_of(capture.progress, [&](auto& entry) {
    return origin[entry.first] >= entry.second[entry.first];
  });
}

/// It leaves the captures valid.
void require_no_blocking_capture(const CUctx_st& context) {
  for (const auto& [handle, stream] : all_streams()) {
    require(
        stream->context != &context || stream->kind != Stream::Kind::blocking || !stream->capture,
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
}

CUresult outcome_of(Capture& capture) {
  if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture.thread != std::this_thread::get_id()) {
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  }
  if (capture.invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return is_joined(capture) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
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

void require_no_capture_in(const CUctx_st& context) {
  invalidate_captures([&](const Stream& stream) { return stream.context == &context; });
}

namespace {

/// Writes a stream's status, and returns its capture or null.
const Capture* report_capture(CUstream handle, CUstreamCaptureStatus* status) {
  const Stream& stream = stream_of(handle);
  if (stream.kind == Stream::Kind::legacy) require_no_blocking_capture(*stream.context);
  const Capture* capture = stream.capture.get();
  store(status, CU_STREAM_CAPTURE_STATUS_NONE);
  if (capture == nullptr) return nullptr;
  *status =
      capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return capture;
}

}  // namespace

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return serve([&] {
    require(mode != nullptr && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    std::swap(*mode, this_thread().capture_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return serve([&] { begin_capture(stream_of(handle), mode, nullptr); });
}

CUresult cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph, const CUgraphNode* /*after*/,
                                     const CUgraphEdgeData* /*edges*/, std::size_t /*count*/,
                                     CUstreamCaptureMode mode) {
  return serve([&] { begin_capture(stream_of(handle), mode, graph_of(graph).get()); });
}

/// The capture ends even if the wrong thread calls this.
CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return serve([&] {
    if (graph != nullptr) *graph = nullptr;
    const std::shared_ptr<Capture> capture = stream_of(handle).capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->origin != &stream_of(handle))
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    const CUresult outcome = outcome_of(*capture);
    for (const auto& [unused, stream] : all_streams()) {
      if (stream->capture == capture) stream->capture.reset();
    }
    if (capture->owns_graph && (outcome != CUDA_SUCCESS || graph == nullptr)) {
      remove_graph(capture->graph.get());
    }
    require(outcome == CUDA_SUCCESS, outcome);
    if (graph != nullptr) *graph = capture->graph.get();
  });
}

/// It reports no dependencies.
CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                const CUgraphEdgeData** /*edges*/, std::size_t* dependency_count) {
  return serve([&] {
    const Capture* capture = report_capture(handle, status);
    if (capture == nullptr) return;
    if (id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = capture->graph.get();
    if (dependency_count != nullptr) *dependency_count = 0;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return serve([&] { report_capture(handle, status); }, InCheckpoint::answers);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
