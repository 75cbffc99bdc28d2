#include <bit>
#include <cstddef>

#include "stand_ins/cuda/runtime/call.hpp"

namespace vmm::cuda_stand_in {
namespace {

CUdeviceptr device_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// For the calls that take an empty request as a request to initialise.
CUresult succeed() { return CUDA_SUCCESS; }

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return call_in_context(cuMemGetInfo, free, total);
}

cudaError_t cudaMalloc(void** data, std::size_t size) {
  CUdeviceptr address = 0;
  const cudaError_t error =
      size == 0 ? call_in_context(succeed) : call_in_context(cuMemAlloc, &address, size);
  *data = reinterpret_cast<void*>(address);
  return error;
}

cudaError_t cudaFree(void* data) {
  return data == nullptr ? call_in_context(succeed)
                         : call_in_context(cuMemFree, device_address(data));
}

cudaError_t cudaMallocAsync(void** data, std::size_t size, cudaStream_t stream) {
  CUdeviceptr address = 0;
  const cudaError_t error = call_in_context(cuMemAllocAsync, &address, size, stream);
  *data = reinterpret_cast<void*>(address);
  return error;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  return call_in_context(cuMemFreeAsync, device_address(data), stream);
}

cudaError_t cudaHostAlloc(void** data, std::size_t size, unsigned flags) {
  *data = nullptr;
  return size == 0 ? call_in_context(succeed) : call_in_context(cuMemHostAlloc, data, size, flags);
}

cudaError_t cudaMallocHost(void** data, std::size_t size) { return cudaHostAlloc(data, size, 0); }

cudaError_t cudaFreeHost(void* data) {
  return data == nullptr ? call_in_context(succeed) : call_in_context(cuMemFreeHost, data);
}

cudaError_t cudaHostRegister(void* data, std::size_t size, unsigned flags) {
  return call_in_context(cuMemHostRegister, data, size, flags);
}

cudaError_t cudaHostUnregister(void* data) { return call_in_context(cuMemHostUnregister, data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call_driver([&] {
    *attributes = {};
    const CUdeviceptr address = device_address(pointer);
    unsigned type = 0;
    if (cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) != CUDA_SUCCESS) {
      attributes->device = cudaInvalidDeviceId;
      return CUDA_SUCCESS;
    }
    attributes->type = static_cast<cudaMemoryType>(type);
    attributes->devicePointer = const_cast<void*>(pointer);
    if (type == CU_MEMORYTYPE_HOST) attributes->hostPointer = attributes->devicePointer;
    return cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call_in_context(cuMemcpyAsync, device_address(to), device_address(from), size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                std::size_t size, cudaStream_t stream) {
  return call_in_context([&] {
    CUcontext target = nullptr;
    CUcontext source = nullptr;
    CUresult result = cuDevicePrimaryCtxRetain(&target, to_device);
    if (result == CUDA_SUCCESS) result = cuDevicePrimaryCtxRetain(&source, from_device);
    if (result != CUDA_SUCCESS) return result;
    return cuMemcpyPeerAsync(device_address(to), target, device_address(from), source, size,
                             stream);
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error == cudaSuccess ? cudaStreamSynchronize(nullptr) : error;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t size, cudaStream_t stream) {
  return call_in_context(cuMemsetD8Async, device_address(to), static_cast<unsigned char>(value),
                         size, stream);
}

cudaError_t cudaMemset(void* to, int value, std::size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  return call_in_context(cuIpcGetMemHandle, reinterpret_cast<CUipcMemHandle*>(handle),
                         device_address(data));
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned flags) {
  CUdeviceptr address = 0;
  const cudaError_t error =
      call_in_context(cuIpcOpenMemHandle, &address, std::bit_cast<CUipcMemHandle>(handle), flags);
  *data = reinterpret_cast<void*>(address);
  return error;
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  return call_in_context(cuIpcCloseMemHandle, device_address(data));
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
