#pragma once

#include <cstddef>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {
namespace detail {

struct DigestKey;
struct Frame;
struct LayerUnpacking;

/// Where the packed bytes of some frames are.
enum class PackedOn { host, device };

/// Each is called with the device current, and throws `vmm::Error` if the launch fails. Frames lie
/// in registered host memory, and `stream` is the backend's native handle.
struct KernelTable {
  /// Loads the code, so that later launches need no device memory.
  void (*load)() = nullptr;
  /// Sets `digest`. The key is copied before the call returns.
  void (*digest)(Frame*, std::size_t count, const DigestKey&, void* stream) = nullptr;
  /// Sets `packed_size` and `pattern`.
  void (*measure)(Frame*, std::size_t count, void* stream) = nullptr;
  /// Writes the `packed_size` bytes at `packed`, or reports `coding_failed`.
  void (*pack)(Frame*, std::size_t count, PackedOn, void* stream) = nullptr;
  /// Writes the `size` bytes at `data`, or reports `coding_failed`.
  void (*unpack)(Frame*, std::size_t count, PackedOn, void* stream) = nullptr;
  /// Writes a streamed layer, as fast as the whole device can. The job is copied before the call
  /// returns, and its frames lie in device memory.
  void (*unpack_layer)(const LayerUnpacking&, void* stream) = nullptr;
};

}  // namespace detail

/// The device code behind packing, streaming, change detection and verification. It is a plain
/// value, so one file built by a GPU compiler can hand it to the rest of a program: see
/// `vmm::gpu_kernels()` in <vmm/coding/gpu_kernels.cuh>. It can be made empty and copied; its
/// members are not public.
using Kernels = detail::KernelTable;

}  // namespace vmm
