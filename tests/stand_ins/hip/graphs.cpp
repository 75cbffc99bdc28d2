// Capture and replay. A graph is the work of its streams, in the order in which it was given.

#include <utility>

#include "stand_ins/hip/streams.hpp"

struct ihipGraph {
  std::vector<vmm::stand_in::Work> nodes;
};

struct hipGraphExec {
  std::vector<vmm::stand_in::Work> nodes;
};

namespace vmm::stand_in {
namespace {

bool is_capture_mode(hipStreamCaptureMode mode) {
  return mode == hipStreamCaptureModeGlobal || mode == hipStreamCaptureModeThreadLocal ||
         mode == hipStreamCaptureModeRelaxed;
}

}  // namespace

extern "C" {

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return serve(__func__, [&](RuntimeLock&) {
    require(mode != nullptr && is_capture_mode(*mode));
    std::swap(*mode, this_thread().capture_mode);
  });
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return serve(__func__, [&](RuntimeLock&) {
    const auto queue = queue_of(stream);
    require(!queue->is_null, hipErrorStreamCaptureUnsupported);
    require(is_capture_mode(mode));
    require(!queue->capture, hipErrorIllegalState);
    queue->capture = std::make_shared<Capture>(Capture{mode});
  });
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return serve(__func__, [&](RuntimeLock&) {
    require(status != nullptr);
    const auto queue = queue_of(stream);
    for (const auto& other : all_queues()) {
      require(!(queue->is_null && other->capture && other->blocking),
              hipErrorStreamCaptureImplicit);
    }
    *status = !queue->capture               ? hipStreamCaptureStatusNone
              : queue->capture->invalidated ? hipStreamCaptureStatusInvalidated
                                            : hipStreamCaptureStatusActive;
  });
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return serve(__func__, [&](RuntimeLock&) {
    require(graph != nullptr);
    const auto queue = queue_of(stream);
    require(queue->capture != nullptr, hipErrorIllegalState);
    require(queue->capture->mode == hipStreamCaptureModeRelaxed ||
                queue->capture->thread == std::this_thread::get_id(),
            hipErrorStreamCaptureWrongThread);
    const std::shared_ptr<Capture> capture = queue->capture;
    for (const auto& other : all_queues()) {
      if (other->capture == capture) other->capture.reset();
    }
    *graph = nullptr;
    require(!capture->invalidated, hipErrorStreamCaptureInvalidated);
    *graph = new ihipGraph{std::move(capture->nodes)};
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  return serve(__func__, [&](RuntimeLock&) {
    require(graph != nullptr);
    delete graph;
  });
}

hipError_t hipGraphInstantiate(hipGraphExec_t* exec, hipGraph_t graph, hipGraphNode_t* /*culprit*/,
                               char* /*log*/, std::size_t /*log_size*/) {
  return serve(__func__, [&](RuntimeLock&) {
    require(exec != nullptr && graph != nullptr);
    *exec = new hipGraphExec{graph->nodes};
  });
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* exec, hipGraph_t graph,
                                        unsigned long long /*flags*/) {
  return hipGraphInstantiate(exec, graph, nullptr, nullptr, 0);
}

hipError_t hipGraphExecDestroy(hipGraphExec_t exec) {
  return serve(__func__, [&](RuntimeLock&) {
    require(exec != nullptr);
    delete exec;
  });
}

hipError_t hipGraphLaunch(hipGraphExec_t exec, hipStream_t stream) {
  return serve(__func__, [&](RuntimeLock&) {
    require(exec != nullptr);
    for (const Work& node : exec->nodes) submit(*queue_of(stream), node);
  });
}

}  // extern "C"
}  // namespace vmm::stand_in
