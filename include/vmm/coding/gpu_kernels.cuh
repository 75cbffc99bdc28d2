#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "vmm/detail/base/require_cpp20.hpp"
#include "vmm/detail/codec/gpu_digest.cuh"
#include "vmm/detail/codec/gpu_packing.cuh"
#include "vmm/detail/codec/gpu_vendor.cuh"
#include "vmm/kernels.hpp"

namespace vmm {
namespace detail::coding::gpu {

/// Digesting and measuring take the whole device, with a block for each frame, and no other kernel
/// starts before their last block has. This many frames keep a launch to about a millisecond.
inline constexpr std::uint32_t most_frames_scanned = 4096;

/// Kernels that pack to the host or unpack from it are bound by the link. Two launches of 32 blocks
/// fill PCIe 5, and more only slow down the caller's own kernels.
inline std::uint32_t most_coding_blocks(PackedOn where) {
  return where == PackedOn::host ? 32 : most_frames_scanned;
}

inline Launch over_frames(const char* operation, std::size_t count, std::uint32_t most_blocks,
                          void* stream) {
  return {.operation = operation,
          .blocks = count < most_blocks ? static_cast<std::uint32_t>(count) : most_blocks,
          .threads = columns,
          .stream = stream};
}

template <class Kernel, class... Arguments>
void scan_frames(Kernel kernel, const char* operation, void* stream, Frame* frames,
                 std::size_t count, const Arguments&... arguments) {
  for (std::size_t first = 0; first < count; first += most_frames_scanned) {
    const std::size_t part = std::min<std::size_t>(count - first, most_frames_scanned);
    launch(kernel, over_frames(operation, part, most_frames_scanned, stream), frames + first, part,
           arguments...);
  }
}

}  // namespace detail::coding::gpu

/// The kernels for packing, change detection and verification, for the vendor whose compiler builds
/// this file. Each translation unit has its own copy of them, which is why this is `static`.
[[nodiscard]] static inline Kernels gpu_kernels() {
  using namespace detail::coding::gpu;
  using detail::DigestKey;
  using detail::Frame;
  using detail::PackedOn;

  Kernels kernels;
  kernels.load = [] {
    load(digest_kernel);
    load(measure_kernel);
    load(pack_kernel);
    load(unpack_kernel);
    load(unpack_layer_kernel);
  };
  kernels.digest = [](Frame* frames, std::size_t count, const DigestKey& key, void* stream) {
    scan_frames(digest_kernel, "digest", stream, frames, count, key);
  };
  kernels.measure = [](Frame* frames, std::size_t count, void* stream) {
    scan_frames(measure_kernel, "measure", stream, frames, count);
  };
  kernels.pack = [](Frame* frames, std::size_t count, PackedOn where, void* stream) {
    launch(pack_kernel, over_frames("pack", count, most_coding_blocks(where), stream), frames,
           count);
  };
  kernels.unpack = [](Frame* frames, std::size_t count, PackedOn where, void* stream) {
    launch(unpack_kernel, over_frames("unpack", count, most_coding_blocks(where), stream), frames,
           count);
  };
  kernels.unpack_layer = [](const detail::LayerUnpacking& job, void* stream) {
    launch(unpack_layer_kernel, over_frames("unpack a layer", job.count, ~0U, stream), job);
  };
  return kernels;
}

}  // namespace vmm
