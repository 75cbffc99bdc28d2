// Streams and events.

#include <bit>

#include "stand_ins/cuda/runtime/call.hpp"

namespace vmm::cuda_stand_in {
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return call_in_context(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call_in_context(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return call_driver(cuStreamDestroy, stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return call_in_context(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return call_in_context(cuStreamQuery, stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call_in_context(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call_in_context(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return call_in_context(cuLaunchHostFunc, stream, function, argument);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call_in_context(cuEventCreate, event, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) { return call_driver(cuEventDestroy, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call_in_context(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags == 0 ? cudaEventRecord(event, stream) : report(CUDA_ERROR_NOT_SUPPORTED);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return call_driver(cuEventQuery, event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call_driver(cuEventSynchronize, event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call_driver(cuEventElapsedTime, milliseconds, start, end);
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return call_driver(cuIpcGetEventHandle, reinterpret_cast<CUipcEventHandle*>(handle), event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return call_in_context(cuIpcOpenEventHandle, event, std::bit_cast<CUipcEventHandle>(handle));
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
