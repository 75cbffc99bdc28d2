#include <cstddef>

#include "stand_ins/cuda/runtime/call.hpp"

namespace vmm::cuda_stand_in {
extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
  const cudaError_t error = call_driver(cuThreadExchangeStreamCaptureMode, &exchanged);
  *mode = static_cast<cudaStreamCaptureMode>(exchanged);
  return error;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call_in_context(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call_in_context(cuStreamEndCapture, stream, graph);
}

/// CUDA 12's form of `cudaStreamGetCaptureInfo`.
// NOLINTNEXTLINE(readability-identifier-naming)
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                        unsigned long long* id, cudaGraph_t* graph,
                                        const cudaGraphNode_t** dependencies, std::size_t* count) {
  CUstreamCaptureStatus found = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t found_id = 0;
  const cudaError_t error = call_in_context(cuStreamGetCaptureInfo, stream, &found, &found_id,
                                            graph, dependencies, nullptr, count);
  *status = static_cast<cudaStreamCaptureStatus>(found);
  if (id != nullptr) *id = found_id;
  return error;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* count) {
  return cudaStreamGetCaptureInfo_v2(stream, status, id, graph, dependencies, count);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, std::size_t* count) {
  return call_driver(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return call_in_context(cuGraphInstantiate, executable, graph, flags);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call_in_context(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return call_driver(cuGraphDestroy, graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call_driver(cuGraphExecDestroy, executable);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
