#pragma once

// The codec on a GPU. A block takes a frame at a time.

#include <cstddef>

#include "vmm/detail/codec/decoder.hpp"
#include "vmm/detail/codec/encoder.hpp"
#include "vmm/detail/codec/gpu_block.cuh"
#include "vmm/detail/codec/layer_unpacking.hpp"

namespace vmm::detail::coding::gpu {

static __global__ void __launch_bounds__(columns, resident_blocks)
    measure_kernel(Frame* frames, std::size_t count) {
  __shared__ Ranking ranking;
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    Frame frame = fetch_frame(frames + i);
    measure<BlockThreads>(frame, ranking);
    if (threadIdx.x == 0) {
      frames[i].packed_size = frame.packed_size;
      frames[i].pattern = frame.pattern;
    }
  }
}

static __global__ void __launch_bounds__(columns, resident_blocks)
    pack_kernel(Frame* frames, std::size_t count) {
  __shared__ PackingMemory memory;
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const bool is_packed = pack<BlockThreads>(fetch_frame(frames + i), memory);
    if (!is_packed && threadIdx.x == 0) frames[i].packed_size = coding_failed;
  }
}

static __global__ void __launch_bounds__(columns, resident_blocks)
    unpack_kernel(Frame* frames, std::size_t count) {
  __shared__ UnpackingMemory memory;
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const Damage damage = unpack<BlockThreads>(fetch_frame(frames + i), memory);
    if (damage != Damage::none && threadIdx.x == 0) frames[i].packed_size = coding_failed;
  }
}

/// A block for each frame.
static __global__ void __launch_bounds__(columns, resident_blocks)
    unpack_layer_kernel(const LayerUnpacking job) {
  __shared__ UnpackingMemory memory;
  unpack_layer_frame<BlockThreads>(job, blockIdx.x, memory);
}

}  // namespace vmm::detail::coding::gpu
