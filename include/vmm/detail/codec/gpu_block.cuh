#pragma once

// What the threads of a block do together. A block has one thread per column, and every one of
// them must make each of these calls.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "vmm/detail/codec/cell.hpp"
#include "vmm/detail/codec/frame.hpp"
#include "vmm/detail/codec/gpu_vendor.cuh"

namespace vmm::detail::coding::gpu {

inline constexpr std::uint32_t groups = columns / lanes;

/// The occupancy that kernels are compiled for. Left to aim higher, the compiler spills registers
/// to local memory, which a launch may have to allocate.
#if defined(__HIP__)
inline constexpr std::uint32_t resident_blocks = 3;  // All that fit the shared memory of a gfx942.
#else
inline constexpr std::uint32_t resident_blocks = 4;
#endif

/// Reads an entry of the frame table, in one request over the link. It is also a barrier, so what
/// a block kept in shared memory for the previous frame can be overwritten afterwards.
__device__ inline Frame fetch_frame(const Frame* entry) {
  constexpr std::uint32_t count = sizeof(Frame) / sizeof(std::uint64_t);
  __shared__ std::uint64_t words[count];
  if (threadIdx.x < count) {
    words[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(entry)[threadIdx.x];
  }
  __syncthreads();
  Frame frame;
  memcpy(&frame, words, sizeof frame);
  __syncthreads();
  return frame;
}

struct Scan {
  std::uint32_t before;  ///< Over the threads below this one.
  std::uint32_t total;   ///< Over all threads.
};

/// Combines the threads' values. Zero must be the identity of `combine`.
template <class Combine>
__device__ Scan scan(std::uint32_t value, Combine combine) {
  __shared__ std::uint32_t group_totals[groups];
  const std::uint32_t lane = threadIdx.x % lanes;
  const std::uint32_t group = threadIdx.x / lanes;

  VMM_UNROLL
  for (std::uint32_t distance = 1; distance < lanes; distance *= 2) {
    const std::uint32_t lower = from_lower_lane(value, distance);
    if (lane >= distance) value = combine(value, lower);
  }
  const std::uint32_t lower = from_lower_lane(value, 1);
  if (lane == lanes - 1) group_totals[group] = value;
  __syncthreads();

  Scan result{.before = lane == 0 ? 0 : lower, .total = 0};
  VMM_UNROLL
  for (std::uint32_t other = 0; other < groups; ++other) {
    if (other < group) result.before = combine(result.before, group_totals[other]);
    result.total = combine(result.total, group_totals[other]);
  }
  __syncthreads();
  return result;
}

/// The link carries 128-byte requests at best. If this many threads sit out the start of a copy,
/// each group's accesses to `host` begin on such a boundary.
__device__ inline std::uint32_t skew_of(const std::byte* host) {
  return static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(host) % 128) / cell_bytes;
}

/// Copies `size` bytes to aligned host memory, and pads them there to whole cells.
__device__ inline void copy_to_host(std::byte* host, const void* from, std::uint32_t size) {
  const std::uint32_t skew = skew_of(host);
  for (std::uint32_t slot = threadIdx.x; slot < skew + cells_in(size); slot += columns) {
    if (slot >= skew) store_aligned(host, slot - skew, load_cell(from, size, slot - skew));
  }
}

/// Copies `size` bytes from aligned host memory that is padded to whole cells. Each thread asks
/// for several cells before it waits for any, so a tile costs one round trip.
__device__ inline void copy_from_host(void* to, const std::byte* host, std::uint32_t size) {
  constexpr std::uint32_t depth = 4;
  const std::uint32_t skew = skew_of(host);
  const std::uint32_t count = cells_in(size);
  for (std::uint32_t slot = threadIdx.x; slot < skew + count; slot += depth * columns) {
    const std::uint32_t first = slot - skew;  // Wraps past `count` for a thread that sits out.
    Cell cells[depth] = {};
    VMM_UNROLL
    for (std::uint32_t i = 0; i < depth; ++i) {
      const std::uint32_t index = first + i * columns;
      if (index < count) cells[i] = load_aligned(host, index);
    }
    VMM_UNROLL
    for (std::uint32_t i = 0; i < depth; ++i) {
      const std::uint32_t index = first + i * columns;
      if (index < count) store_cell(to, size, index, cells[i]);
    }
  }
}

/// Runs the steps of threads.hpp. With a barrier on both sides, a step cannot race with what is
/// read between steps.
struct BlockThreads {
  template <class T>
  struct Storage {
    T own;

    __device__ T& operator[](std::uint32_t /*thread*/) { return own; }
    __device__ const T& operator[](std::uint32_t /*thread*/) const { return own; }
  };

  template <class Work>
  static __device__ void step(Work work) {
    __syncthreads();
    work(threadIdx.x);
    __syncthreads();
  }

  static __device__ std::uint32_t prefix_sum(Storage<std::uint32_t>& values) {
    const Scan sums = scan(values.own, [](std::uint32_t a, std::uint32_t b) { return a + b; });
    values.own = sums.before;
    return sums.total;
  }

  static __device__ std::uint32_t bitwise_or(const Storage<std::uint32_t>& values) {
    return scan(values.own, [](std::uint32_t a, std::uint32_t b) { return a | b; }).total;
  }

  static __device__ void send(std::byte* host, const void* from, std::uint32_t size) {
    step([&](std::uint32_t /*thread*/) { copy_to_host(host, from, size); });
  }

  static __device__ void receive(void* to, const std::byte* host, std::uint32_t size) {
    step([&](std::uint32_t /*thread*/) { copy_from_host(to, host, size); });
  }
};

}  // namespace vmm::detail::coding::gpu
