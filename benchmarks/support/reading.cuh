#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "model.cuh"

namespace bench {

static __device__ unsigned keeps_the_reads;

static __global__ void read_words(const uint4* words, std::size_t count) {
  unsigned sum = 0;
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    const uint4 four = words[i];
    sum += four.x ^ four.y ^ four.z ^ four.w;
  }
  if (sum == 1) keeps_the_reads = sum;
}

/// Queues a kernel that reads each byte once, as a decode step reads each weight.
inline void read_once(const void* data, std::size_t size, cudaStream_t stream) {
  read_words<<<2048, 256, 0, stream>>>(static_cast<const uint4*>(data), size / sizeof(uint4));
  check(cudaGetLastError());
}

}  // namespace bench
