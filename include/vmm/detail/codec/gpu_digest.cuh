#pragma once

// `digest_of` on a GPU, with a block for each frame.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/digest.hpp"
#include "vmm/detail/codec/gpu_block.cuh"

namespace vmm::detail::coding::gpu {

/// `hash_column` for a full and aligned frame, with enough loads in flight to keep memory busy.
__device__ inline Digest hash_full_column(const Cell* key, const std::byte* data) {
  constexpr std::uint32_t depth = 8;
  static_assert(frame_rows % depth == 0);
  Digest sums;
  for (std::uint32_t row = 0; row < frame_rows; row += depth) {
    Cell cells[depth];
    VMM_UNROLL
    for (std::uint32_t i = 0; i < depth; ++i) {
      cells[i] = load_aligned(data, (row + i) * columns + threadIdx.x);
    }
    VMM_UNROLL
    for (std::uint32_t i = 0; i < depth; ++i) absorb(sums, cells[i], key + row + i);
  }
  return sums;
}

static __global__ void __launch_bounds__(columns, resident_blocks)
    digest_kernel(Frame* frames, std::size_t count, const DigestKey key) {
  __shared__ DigestRounds rounds;
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const Frame frame = fetch_frame(frames + i);
    pass_on(rounds.second, threadIdx.x,
            frame.size == frame_bytes && is_cell_aligned(frame.data)
                ? hash_full_column(key.first, frame.data)
                : hash_column(key.first, frame.data, frame.size, columns, threadIdx.x));
    __syncthreads();
    if (threadIdx.x < second_columns) second_round(key, rounds, threadIdx.x);
    __syncthreads();
    if (threadIdx.x == 0) frames[i].digest = third_round(key, rounds, frame.size);
  }
}

}  // namespace vmm::detail::coding::gpu
