#pragma once

// What the stand-in's libcuda.so.1 exports beyond the driver API, for tests and for its other
// libraries.

#include <cuda.h>

#include <cstddef>

extern "C" {

/// The device memory that this process has created and not given back, on all devices.
std::size_t cuda_stand_in_bytes_in_use();

/// The most that `cuda_stand_in_bytes_in_use` has been since the last call of this function.
std::size_t cuda_stand_in_take_peak_bytes();

/// Whether the memory at `address` was created RDMA-capable: 1 or 0, or -1 if none is mapped.
int cuda_stand_in_is_rdma_capable(CUdeviceptr address);

/// Makes whole mappings inaccessible without waiting for work. Unlike the driver's calls, it also
/// takes the memory of `cuMemAlloc`.
CUresult cuda_stand_in_revoke_access(CUdeviceptr address, std::size_t size);

/// Work queued on `stream` from now on waits until `cuda_stand_in_release_streams` is called.
CUresult cuda_stand_in_hold_stream(CUstream stream);
void cuda_stand_in_release_streams();

/// The `n`th call of the driver from now, on any thread, waits before it does anything, until
/// `cuda_stand_in_release_call` is called. A signal handler may call that. Other calls go on.
void cuda_stand_in_hold_call(unsigned n);
void cuda_stand_in_release_call();
int cuda_stand_in_is_call_held();

struct CudaStandInRange {
  const void* data;
  std::size_t size;
};

/// The memory that a kernel uses. Empty ranges are left out.
struct CudaStandInKernel {
  CudaStandInRange inputs[4];
  CudaStandInRange output;     ///< Must be writable, and keeps its bytes.
  CudaStandInRange workspace;  ///< One byte in every 64 KiB is overwritten.
};

/// Queues or captures a kernel that computes nothing, and faults if its memory is not accessible.
CUresult cuda_stand_in_launch(const CudaStandInKernel* kernel, CUstream stream);
}

/// The same for the other libraries. They look it up, since `vmm run` exports only real functions.
inline CUresult launch_on_stand_in(const CudaStandInKernel* kernel, CUstream stream) {
  static void* const function = [] {
    void* found = nullptr;
    cuGetProcAddress_v2("cuda_stand_in_launch", &found, CUDA_VERSION, 0, nullptr);
    return found;
  }();
  return reinterpret_cast<decltype(&cuda_stand_in_launch)>(function)(kernel, stream);
}
