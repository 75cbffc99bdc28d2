// Devices, errors and the driver's entry points.

#include <array>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <utility>

#include "stand_ins/cuda/runtime/call.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// The `cudaDeviceProp` of CUDA 12. It begins as that of CUDA 13 does.
struct DeviceProperties12 {
  std::array<std::byte, offsetof(cudaDeviceProp, multiProcessorCount)> common;
  int device_overlap;
  int multiprocessor_count;
  std::array<int, 58> unused;
  int max_threads_per_multiprocessor;
  std::array<int, 101> also_unused;
};

static_assert(CUDART_VERSION / 1000 == 13, "the stand-in needs the headers of CUDA 13");
static_assert(sizeof(DeviceProperties12) == 1032);

CUresult get_properties(cudaDeviceProp* properties, int device) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    cuDeviceGetAttribute(&value, which, device);
    return value;
  };
  cudaDeviceProp& p = *properties = {};
  std::snprintf(p.name, sizeof p.name, "CUDA stand-in");
  p.major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  p.multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  p.warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  p.maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  p.maxThreadsDim[0] = p.maxThreadsDim[1] = p.maxThreadsDim[2] = p.maxThreadsPerBlock;
  p.maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  p.maxGridSize[0] = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  p.maxGridSize[1] = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y);
  p.maxGridSize[2] = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z);
  p.sharedMemPerBlock =
      static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK));
  p.pciBusID = attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
  return cuDeviceTotalMem(&p.totalGlobalMem, device);
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* text = nullptr;
  cuGetErrorName(static_cast<CUresult>(error), &text);
  return text != nullptr ? text : "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* text = nullptr;
  cuGetErrorString(static_cast<CUresult>(error), &text);
  return text != nullptr ? text : "unrecognized error code";
}

cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  return call_driver(cuGetProcAddress_v2, name, address, static_cast<int>(version), flags, nullptr);
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, address, CUDART_VERSION, flags, status);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return call_driver(cuDeviceGetCount, count);
}

cudaError_t cudaSetDevice(int device) { return call_driver(make_current, device); }

cudaError_t cudaGetDevice(int* device) {
  return call_driver([&] {
    if (cuCtxGetDevice(device) != CUDA_SUCCESS) *device = 0;
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return call_driver(cuDeviceGetAttribute, value, static_cast<CUdevice_attribute>(attribute),
                     device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call_driver(get_properties, properties, device);
}

// NOLINTNEXTLINE(readability-identifier-naming)
cudaError_t cudaGetDeviceProperties_v2(DeviceProperties12* properties, int device) {
  cudaDeviceProp current{};
  const cudaError_t error = cudaGetDeviceProperties(&current, device);
  *properties = {};
  std::memcpy(properties->common.data(), &current, properties->common.size());
  properties->multiprocessor_count = current.multiProcessorCount;
  properties->max_threads_per_multiprocessor = current.maxThreadsPerMultiProcessor;
  return error;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return call_driver(cuDeviceGetPCIBusId, text, size, device);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return call_driver(cuDeviceCanAccessPeer, can, device, peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return call_in_context([&] {
    CUcontext context = nullptr;
    const CUresult result = cuDevicePrimaryCtxRetain(&context, peer);
    return result == CUDA_SUCCESS ? cuCtxEnablePeerAccess(context, flags) : result;
  });
}

cudaError_t cudaDeviceSynchronize() { return call_in_context(cuCtxSynchronize); }

/// vLLM looks it up in this very library.
cudaError_t cudaDeviceReset() { return cudaErrorNotSupported; }

}  // extern "C"
}  // namespace vmm::cuda_stand_in
