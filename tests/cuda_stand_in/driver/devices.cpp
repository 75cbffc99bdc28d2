// Devices and their primary contexts, which are the only contexts.

#include "cuda_stand_in/driver/devices.hpp"

#include <array>
#include <cstdio>

#include "cuda_stand_in/driver/call.hpp"
#include "cuda_stand_in/driver/capacity.hpp"
#include "cuda_stand_in/driver/settings.hpp"

struct CUctx_st {
  bool active = false;
};

namespace vmm::cuda_stand_in {
namespace {

std::array<CUctx_st, max_devices> primary_contexts;

CUctx_st& primary_context(int ordinal) {
  require_device(ordinal);
  return primary_contexts.at(static_cast<std::size_t>(ordinal));
}

/// Those of an H100. Any other attribute is 0.
int attribute_value(CUdevice_attribute attribute, int ordinal) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return settings().supports_rdma ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 0xffff;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 * 1024;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return ordinal;
    default: return 0;
  }
}

}  // namespace

void require_device(int ordinal) {
  require(ordinal >= 0 && ordinal < settings().device_count, CUDA_ERROR_INVALID_DEVICE);
}

int current_device() {
  const auto& contexts = this_thread().contexts;
  require(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
  return static_cast<int>(contexts.back() - primary_contexts.data());
}

extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  const CUresult result = initialize();
  if (result != CUDA_SUCCESS) return result;
  return serve([] { require(settings().device_count > 0, CUDA_ERROR_NO_DEVICE); });
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13020;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return serve([&] { *count = settings().device_count; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return serve([&] {
    require_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return serve([&] {
    require_device(device);
    *value = attribute_value(attribute, device);
  });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  return serve([&] {
    require_device(device);
    *bytes = settings().capacity;
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return serve([&] {
    require_device(device);
    *uuid = {};
    uuid->bytes[sizeof uuid->bytes - 1] = static_cast<char>(device);
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  return serve([&] {
    require_device(device);
    std::snprintf(text, static_cast<std::size_t>(size), "0000:%02x:00.0", device);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return serve([&] {
    require_device(device);
    require_device(peer);
    *can = device != peer ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve([&] {
    CUctx_st& primary = primary_context(device);
    if (!primary.active && settings().context_bytes != 0) {
      capacity().take(device, settings().context_bytes);
    }
    primary.active = true;
    *context = &primary;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return serve([&] {
    *flags = 0;
    *active = primary_context(device).active ? 1 : 0;
  });
}

// These two change nothing.
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return serve([&] { require_device(device); });
}
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  return serve([&] { require(peer != nullptr, CUDA_ERROR_INVALID_CONTEXT); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return serve([&] {
    const auto& contexts = this_thread().contexts;
    *context = contexts.empty() ? nullptr : contexts.back();
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return serve([&] {
    auto& contexts = this_thread().contexts;
    if (!contexts.empty()) contexts.pop_back();
    if (context != nullptr) contexts.push_back(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return serve([&] {
    require(context != nullptr);
    this_thread().contexts.push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return serve([&] {
    auto& contexts = this_thread().contexts;
    require(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (context != nullptr) *context = contexts.back();
    contexts.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return serve([&] { *device = current_device(); });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
