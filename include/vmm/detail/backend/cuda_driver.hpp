#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <cstddef>
#include <string>

#include "vmm/detail/backend/driver_error.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// The entry points of the CUDA driver, which is opened at first use.
///
/// Each is asked for at the version in its type's name. The header's version would not do: later
/// toolkits give some of these names new signatures.
class CudaDriver {
  using Lookup = PFN_cuGetProcAddress_v11030;

  static Lookup open() {
    void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
    void* lookup = library != nullptr ? ::dlsym(library, "cuGetProcAddress") : nullptr;
    if (lookup == nullptr) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this message per thread.
      fail(Cause::unavailable, std::string("there is no CUDA driver: ") + ::dlerror());
    }
    return reinterpret_cast<Lookup>(lookup);
  }

  template <class Function>
  Function find(const char* symbol, int version) const {
    void* address = nullptr;
    const CUresult result = lookup_(symbol, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
    if (result != CUDA_SUCCESS || address == nullptr) {
      fail(Cause::unavailable,
           std::string("there is no CUDA driver of version 12.0 or later: it lacks ") + symbol,
           result);
    }
    return reinterpret_cast<Function>(address);
  }

  [[gnu::cold, gnu::noinline]] CudaDriver() {
    check(init(0), "cuInit");
    Process::watch_exit();
  }

  [[nodiscard]] const char* name_of(CUresult result) const {
    const char* name = nullptr;
    error_name(result, &name);
    return name;
  }

  Lookup lookup_ = open();

 public:
  static CudaDriver& get() {
    static CudaDriver driver;
    return driver;
  }

  /// Null if the driver is too old to have it.
  [[nodiscard]] void* find_if_any(const char* symbol, int version) const {
    void* address = nullptr;
    const CUresult result = lookup_(symbol, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
    return result == CUDA_SUCCESS ? address : nullptr;
  }

  void check(CUresult result, const char* call, std::size_t bytes = 0,
             Resource memory = Resource::device, std::size_t available = 0) const {
    if (result != CUDA_SUCCESS)
      fail_driver(result, name_of(result), call, bytes, memory, available);
  }

#define VMM_ENTRY(member, symbol, version) \
  PFN_##symbol##_v##version member = find<PFN_##symbol##_v##version>(#symbol, version)

  VMM_ENTRY(error_name, cuGetErrorName, 6000);
  VMM_ENTRY(error_text, cuGetErrorString, 6000);
  VMM_ENTRY(init, cuInit, 2000);
  VMM_ENTRY(device_count, cuDeviceGetCount, 2000);
  VMM_ENTRY(device, cuDeviceGet, 2000);
  VMM_ENTRY(attribute, cuDeviceGetAttribute, 2000);
  VMM_ENTRY(uuid, cuDeviceGetUuid, 11040);
  VMM_ENTRY(bus_id, cuDeviceGetPCIBusId, 4010);
  VMM_ENTRY(can_access_peer, cuDeviceCanAccessPeer, 4000);
  VMM_ENTRY(retain_context, cuDevicePrimaryCtxRetain, 7000);
  VMM_ENTRY(release_context, cuDevicePrimaryCtxRelease, 11000);
  VMM_ENTRY(context_state, cuDevicePrimaryCtxGetState, 7000);
  VMM_ENTRY(current_context, cuCtxGetCurrent, 4000);
  VMM_ENTRY(current_device, cuCtxGetDevice, 2000);
  VMM_ENTRY(push_context, cuCtxPushCurrent, 4000);
  VMM_ENTRY(pop_context, cuCtxPopCurrent, 4000);
  VMM_ENTRY(synchronize_context, cuCtxSynchronize, 2000);
  VMM_ENTRY(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010);
  VMM_ENTRY(memory_info, cuMemGetInfo, 3020);
  VMM_ENTRY(granularity, cuMemGetAllocationGranularity, 10020);
  VMM_ENTRY(create, cuMemCreate, 10020);
  VMM_ENTRY(release, cuMemRelease, 10020);
  VMM_ENTRY(export_handle, cuMemExportToShareableHandle, 10020);
  VMM_ENTRY(import_handle, cuMemImportFromShareableHandle, 10020);
  VMM_ENTRY(reserve, cuMemAddressReserve, 10020);
  VMM_ENTRY(unreserve, cuMemAddressFree, 10020);
  VMM_ENTRY(map, cuMemMap, 10020);
  VMM_ENTRY(set_access, cuMemSetAccess, 10020);
  VMM_ENTRY(unmap, cuMemUnmap, 10020);
  VMM_ENTRY(register_host, cuMemHostRegister, 6050);
  VMM_ENTRY(device_pointer, cuMemHostGetDevicePointer, 3020);
  VMM_ENTRY(unregister_host, cuMemHostUnregister, 4000);
  VMM_ENTRY(create_stream, cuStreamCreate, 2000);
  VMM_ENTRY(destroy_stream, cuStreamDestroy, 4000);
  VMM_ENTRY(synchronize_stream, cuStreamSynchronize, 2000);
  VMM_ENTRY(is_capturing, cuStreamIsCapturing, 10000);
  VMM_ENTRY(stream_id, cuStreamGetId, 12000);
  VMM_ENTRY(wait, cuStreamWaitEvent, 3020);
  VMM_ENTRY(copy, cuMemcpyAsync, 4000);
  VMM_ENTRY(fill, cuMemsetD8Async, 3020);
  VMM_ENTRY(create_event, cuEventCreate, 2000);
  VMM_ENTRY(destroy_event, cuEventDestroy, 4000);
  VMM_ENTRY(record, cuEventRecord, 2000);
  VMM_ENTRY(query_event, cuEventQuery, 2000);
  VMM_ENTRY(synchronize_event, cuEventSynchronize, 2000);

#undef VMM_ENTRY
};

}  // namespace vmm::detail
