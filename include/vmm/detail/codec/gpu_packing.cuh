#pragma once

// The codec of packing.hpp on a GPU. A block takes a frame at a time, and goes through its tiles
// in order. Every branch around a barrier depends only on values that the whole block shares.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/gpu_block.cuh"
#include "vmm/detail/codec/layout.hpp"
#include "vmm/detail/codec/tile.hpp"

namespace vmm::detail::coding::gpu {

/// Gives up at the first tile that breaks the pattern, so most frames cost one tile.
__device__ inline bool repeats(const Frame& frame, std::uint64_t pattern) {
  for (std::uint32_t first = 0; first < cells_in(frame.size); first += tile_cells) {
    std::uint32_t departed = 0;
    VMM_UNROLL
    for (std::uint32_t row = 0; row < tile_rows; ++row) {
      departed |= departure(frame, first + row * columns + threadIdx.x, pattern);
    }
    if (__syncthreads_or(departed != 0) != 0) return false;
  }
  return true;
}

struct TilePlan {
  TileHeader header;           ///< The same in every thread.
  std::uint32_t first_escape;  ///< For this thread's column.
};

__device__ inline TilePlan plan_tile(const Column& values) {
  static_assert(columns == exponent_count, "each thread ranks one window");
  __shared__ std::uint32_t votes[exponent_count];
  votes[threadIdx.x] = 0;
  if (__syncthreads_or(!is_zero(values)) == 0) return {};
  atomicAdd(&votes[sample_exponent(values, threadIdx.x)], 1U);
  __syncthreads();
  const std::uint32_t base = base_of_rank(block_max(window_rank(votes, threadIdx.x)));
  const Scan escapes = block_sum(count_escapes(values, base));
  return {.header = header_for(base, escapes.total), .first_escape = escapes.before};
}

__device__ inline std::uint32_t measure_tiles(const Frame& frame) {
  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    stored += stored_size(plan_tile(load_column(tile_data(frame, tile), threadIdx.x)).header);
  }
  return smaller_form(frame, stored);
}

__device__ inline void send_coded(std::byte* packed, const Column& values, const TilePlan& plan) {
  __shared__ CodedTile coded;
  const std::uint32_t size = stored_size(plan.header);
  encode_column(coded, threadIdx.x, plan.header.base, plan.first_escape, values);
  const std::uint32_t padding = plan.header.escapes + threadIdx.x;
  if (CodedTile::fixed_bytes + padding < size) coded.escapes[padding] = 0;
  __syncthreads();
  send(packed, &coded, size);
  __syncthreads();
}

__device__ inline void receive_coded(std::byte* tile, const std::byte* packed,
                                     const TileHeader& header) {
  __shared__ CodedTile coded;
  receive(&coded, packed, stored_size(header));
  __syncthreads();
  const Scan escapes = block_sum(count_escapes(coded, threadIdx.x));
  if (escapes.total == header.escapes) {
    store_column(tile, threadIdx.x, decode_column(coded, threadIdx.x, header.base, escapes.before));
  }
  __syncthreads();
}

/// Plans each tile again, since there is nowhere to keep the plans from measuring. If the data has
/// changed since then, it stops short of overrunning `packed_size`.
__device__ inline void pack_tiled(const Frame& frame) {
  __shared__ Directory directory;
  if (threadIdx.x < frame_tiles) directory.tiles[threadIdx.x] = {};
  std::uint32_t stored = 0;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    const Column values = load_column(tile_data(frame, tile), threadIdx.x);
    const TilePlan plan = plan_tile(values);
    std::byte* const packed = frame.packed + directory_bytes + stored;
    stored += stored_size(plan.header);
    if (tiled_size(frame, stored) > frame.packed_size) return;

    if (threadIdx.x == tile) directory.tiles[tile] = plan.header;
    switch (plan.header.kind) {
      case TileKind::zeros: break;
      case TileKind::coded: send_coded(packed, values, plan); break;
      case TileKind::plain: send(packed, tile_data(frame, tile), tile_bytes); break;
    }
  }
  __syncthreads();
  send(frame.packed, &directory, directory_bytes);
  send(frame.packed + directory_bytes + stored, tile_data(frame, whole_tiles(frame)),
       tail_size(frame));
}

__device__ inline void fill(std::byte* data, std::uint32_t size, std::uint64_t pattern) {
  for (std::uint32_t index = threadIdx.x; index < cells_in(size); index += columns) {
    store_cell(data, size, index, cell_of(pattern, pattern));
  }
}

/// A kernel has no way to throw, so it leaves alone whatever is malformed.
__device__ inline void unpack_tiled(const Frame& frame) {
  __shared__ Directory directory;
  receive(&directory, frame.packed, directory_bytes);
  __syncthreads();
  if (!describes(directory, frame)) return;

  const std::byte* packed = frame.packed + directory_bytes;
  for (std::uint32_t tile = 0; tile < whole_tiles(frame); ++tile) {
    const TileHeader header = directory.tiles[tile];
    switch (header.kind) {
      case TileKind::zeros: fill(tile_data(frame, tile), tile_bytes, 0); break;
      case TileKind::coded: receive_coded(tile_data(frame, tile), packed, header); break;
      case TileKind::plain: receive(tile_data(frame, tile), packed, tile_bytes); break;
    }
    packed += stored_size(header);
  }
  receive(tile_data(frame, whole_tiles(frame)), packed, tail_size(frame));
}

static __global__ void __launch_bounds__(columns, resident_blocks)
    measure_kernel(Frame* frames, std::size_t count) {
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const Frame frame = fetch_frame(frames + i);
    const std::uint64_t pattern = leading_pattern(frame);
    const bool repeated = repeats(frame, pattern);
    const std::uint32_t packed_size = repeated ? 0 : measure_tiles(frame);
    if (threadIdx.x == 0) {
      frames[i].packed_size = packed_size;
      frames[i].pattern = repeated ? pattern : 0;
    }
  }
}

static __global__ void __launch_bounds__(columns, resident_blocks)
    pack_kernel(const Frame* frames, std::size_t count) {
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const Frame frame = fetch_frame(frames + i);
    if (is_plain(frame)) {
      send(frame.packed, frame.data, frame.size);
    } else if (is_tiled(frame)) {
      pack_tiled(frame);
    }
  }
}

static __global__ void __launch_bounds__(columns, resident_blocks)
    unpack_kernel(const Frame* frames, std::size_t count) {
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const Frame frame = fetch_frame(frames + i);
    if (frame.packed_size == 0) {
      fill(frame.data, frame.size, frame.pattern);
    } else if (is_plain(frame)) {
      receive(frame.data, frame.packed, frame.size);
    } else if (is_tiled(frame)) {
      unpack_tiled(frame);
    }
  }
}

}  // namespace vmm::detail::coding::gpu
