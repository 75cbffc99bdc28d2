#pragma once

// Lets the CPU and the GPU run the same source for all that defines the digest and the packed
// format. Such code uses built-in arrays, because nvcc cannot call members of std::array.

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define VMM_PORTABLE __host__ __device__ inline
#else
#define VMM_PORTABLE inline
#endif

// A GPU keeps an array in registers only if every loop that indexes it is unrolled. Rare paths
// stay rolled, or they would take registers from the common ones.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define VMM_DEVICE_PASS 1
#define VMM_UNROLL _Pragma("unroll")
#define VMM_NO_UNROLL _Pragma("unroll 1")
#else
#define VMM_DEVICE_PASS 0
#define VMM_UNROLL
#define VMM_NO_UNROLL
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the CPU must order bytes as a GPU does");
