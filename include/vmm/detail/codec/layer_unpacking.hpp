#pragma once

// Unpacks a streamed layer, on the CPU or on a GPU: see threads.hpp.
//
// A layer's *image* is its packed frames, each between two copies of the layer's random *stamp*. A
// prefetch buffer holds parts of several images, and the host cannot know which: it does not see
// graphs being launched. So a frame is taken from there only if both of its stamps are in place,
// and otherwise from the image itself. That is sound because every copy into the buffer is of whole
// frames, and starts at offset zero or is longer than any frame. It cannot change a part of another
// layer's frame and spare both stamps.

#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/decoder.hpp"

namespace vmm::detail {

/// One frame of an image.
struct ImageFrame {
  std::uint64_t offset = 0;  ///< Of its packed bytes in the image.
  // As in `Frame`.
  std::uint64_t pattern = 0;
  std::uint32_t size = 0;
  std::uint32_t packed_size = 0;
};

using Stamp = coding::Cell;

/// What `KernelTable::unpack_layer` is to do. All addresses are as the device sees them.
struct LayerUnpacking {
  const ImageFrame* frames = nullptr;
  std::size_t count = 0;
  std::size_t frame_size = 0;  ///< Of every frame but the last.
  std::byte* to = nullptr;
  std::byte* image = nullptr;
  std::byte* prefetched = nullptr;  ///< Null, or a prefetch buffer that has room for the image.
  Stamp stamp = {};
  std::uint32_t* is_damaged = nullptr;  ///< Is set if a frame cannot be unpacked.
};

namespace coding {

VMM_PORTABLE bool is_prefetched(const LayerUnpacking& job, const ImageFrame& frame) {
  if (job.prefetched == nullptr) return false;
  const std::byte* packed = job.prefetched + frame.offset;
  return (difference(load_aligned(packed - sizeof(Stamp), 0), job.stamp) |
          difference(load_aligned(packed + frame.packed_size, 0), job.stamp)) == 0;
}

template <class Threads>
VMM_PORTABLE void unpack_layer_frame(const LayerUnpacking& job, std::size_t index,
                                     UnpackingMemory& shared) {
  const ImageFrame stored = job.frames[index];
  Frame frame;
  frame.data = job.to + index * job.frame_size;
  frame.packed = (is_prefetched(job, stored) ? job.prefetched : job.image) + stored.offset;
  frame.size = stored.size;
  frame.packed_size = stored.packed_size;
  frame.pattern = stored.pattern;
  if (unpack<Threads>(frame, shared) != Damage::none) *job.is_damaged = 1;
}

}  // namespace coding
}  // namespace vmm::detail
