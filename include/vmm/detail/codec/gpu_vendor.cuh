#pragma once

// All that the kernels need to know about CUDA and HIP.

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define VMM_GPU(name) hip##name
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#define VMM_GPU(name) cuda##name
#else
#error "vmm's .cuh headers need a CUDA or HIP compiler"
#endif

#include <cstdint>
#include <string>

#include "vmm/error.hpp"

namespace vmm::detail::coding::gpu {

/// Threads exchange registers in groups of this many. A 64-wide wavefront is two such groups.
inline constexpr std::uint32_t lanes = 32;

/// The `value` of the thread `distance` lanes below in the group, or its own if there is none.
__device__ inline std::uint32_t from_lower_lane(std::uint32_t value, std::uint32_t distance) {
#if defined(__HIP__)
  return __shfl_up(value, distance, lanes);
#else
  return __shfl_up_sync(0xffffffff, value, distance, lanes);
#endif
}

inline void check(VMM_GPU(Error_t) status, const char* operation) {
  if (status == VMM_GPU(Success)) return;
  static_cast<void>(VMM_GPU(GetLastError)());  // The exception reports it; the caller's must not.
  fail(Cause::driver, std::string(operation) + ": " + VMM_GPU(GetErrorString)(status),
       static_cast<int>(status));
}

/// Asking about a kernel makes the runtime load it, which it otherwise does at the first launch.
template <class... Parameters>
void load(void (*kernel)(Parameters...)) {
  VMM_GPU(FuncAttributes) attributes;
  check(VMM_GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(kernel)),
        "load kernels");
}

struct Launch {
  const char* operation;
  std::uint32_t blocks;
  std::uint32_t threads;
  void* stream;
};

/// Unlike `<<<>>>`, this learns of a failure without reading the caller's last error.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& how, Parameters... arguments) {
  if (how.blocks == 0) return;
  void* addresses[] = {&arguments...};
  check(VMM_GPU(LaunchKernel)(reinterpret_cast<const void*>(kernel), dim3(how.blocks),
                              dim3(how.threads), addresses, 0,
                              static_cast<VMM_GPU(Stream_t)>(how.stream)),
        how.operation);
}

}  // namespace vmm::detail::coding::gpu

#undef VMM_GPU
