#pragma once

// The runtime API is a layer over the driver API, whose error codes have the same values.

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace vmm::cuda_stand_in {

inline thread_local cudaError_t last_error = cudaSuccess;

/// Keeps a failure as the thread's last error.
inline cudaError_t report(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

inline CUresult make_current(int device) {
  CUcontext context = nullptr;
  const CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  return result == CUDA_SUCCESS ? cuCtxSetCurrent(context) : result;
}

/// Calls the initialised driver.
template <class Function, class... Arguments>
cudaError_t call_driver(Function function, Arguments... arguments) {
  const CUresult result = cuInit(0);
  return report(result == CUDA_SUCCESS ? function(arguments...) : result);
}

/// The same, with device 0 made current on a thread that has no context.
template <class Function, class... Arguments>
cudaError_t call_in_context(Function function, Arguments... arguments) {
  return call_driver([&] {
    CUdevice device = 0;
    const CUresult result =
        cuCtxGetDevice(&device) == CUDA_SUCCESS ? CUDA_SUCCESS : make_current(0);
    return result == CUDA_SUCCESS ? function(arguments...) : result;
  });
}

}  // namespace vmm::cuda_stand_in
