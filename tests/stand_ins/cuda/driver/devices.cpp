#include "stand_ins/cuda/driver/devices.hpp"

#include <cstdio>

#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/settings.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// Those of an H100. Any other attribute is 0.
int attribute_value(CUdevice_attribute attribute, int ordinal) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return settings().supports_rdma ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES:
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return supports_multicast() ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 0xffff;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 * 1024;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return board_of(ordinal);
    default: return 0;
  }
}

}  // namespace

void require_device(int ordinal, CUresult otherwise) {
  require(ordinal >= 0 && ordinal < settings().device_count, otherwise);
}

int device_at(CUmemLocation location, CUresult if_no_device) {
  if (location.type == CU_MEM_LOCATION_TYPE_HOST) return on_host;
  if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && location.id == 0) return on_host;
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  require_device(location.id, if_no_device);
  return location.id;
}

int ordinal_of_board(int board) {
  for (int device = 0; device < settings().device_count; ++device) {
    if (board_of(device) == board) return device;
  }
  refuse(CUDA_ERROR_INVALID_DEVICE);
}

bool are_peers(int device, int other) {
  return settings().supports_peers && device != other && device != on_host && other != on_host;
}

bool supports_multicast() { return settings().supports_peers && settings().device_count > 1; }

extern "C" {

CUresult cuInit(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  const CUresult result = initialize();
  if (result != CUDA_SUCCESS) return result;
  return serve([] { require(settings().device_count > 0, CUDA_ERROR_NO_DEVICE); });
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13020;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return serve([&] { store(count, settings().device_count); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return serve([&] {
    require_device(ordinal);
    store(device, ordinal);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return serve([&] {
    require_device(device);
    require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    store(value, attribute_value(attribute, device));
  });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  return serve([&] {
    require_device(device);
    store(bytes, settings().capacity);
  });
}

CUresult cuDeviceGetName(char* text, int size, CUdevice device) {
  return serve([&] {
    require_device(device);
    require(text != nullptr && size > 0);
    std::snprintf(text, static_cast<std::size_t>(size), "CUDA stand-in");
  });
}

/// That of the MIG instance, if the device is one.
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return serve([&] {
    require_device(device);
    store(uuid, {});
    uuid->bytes[0] = uses_mig() ? 1 : 0;
    uuid->bytes[sizeof uuid->bytes - 1] = static_cast<char>(board_of(device));
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  return serve([&] {
    require_device(device);
    std::snprintf(text, static_cast<std::size_t>(size), "0000:%02x:00.0", board_of(device));
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return serve([&] {
    require_device(device);
    require_device(peer);
    store(can, are_peers(device, peer) ? 1 : 0);
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
