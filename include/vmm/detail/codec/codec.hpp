#pragma once

#include <cstddef>

#include "vmm/detail/codec/frame.hpp"
#include "vmm/kernels.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// A lossless way to store frames in fewer bytes. The three launches queue work on `stream`, with
/// the device current and the frames in registered host memory.
struct Codec {
  using Launch = void (*)(const Kernels& kernels, Frame* frames, std::size_t count, PackedOn where,
                          void* stream);

  /// Whether a tag with these options is saved through this codec.
  bool (*is_selected)(const TagOptions& options);
  /// Sets each frame's `packed_size` and `pattern`, from its `data`.
  Launch measure;
  /// Writes the `packed_size` bytes at each frame's `packed`, or reports `coding_failed`.
  Launch encode;
  /// Writes the `size` bytes at each frame's `data`, or reports `coding_failed`.
  Launch decode;
  /// The same at once, in host memory, so that a backup can be read after the device has faulted.
  void (*decode_on_cpu)(const Frame& frame);
};

}  // namespace vmm::detail
