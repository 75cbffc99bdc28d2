#pragma once

// The lossless codec on the CPU. The kernels in gpu_packing.cuh give the same bytes.

#include "vmm/detail/codec/decoder.hpp"
#include "vmm/detail/codec/encoder.hpp"
#include "vmm/detail/codec/frame.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// Sets `packed_size` and `pattern`.
inline void measure_frame(Frame& frame) {
  coding::Ranking ranking;
  coding::measure<coding::SerialThreads>(frame, ranking);
}

/// Writes the `packed_size` bytes at `packed`, and never more. False if the data no longer packs to
/// the size that was measured.
[[nodiscard]] inline bool pack_frame(const Frame& frame) {
  coding::PackingMemory memory;
  return coding::pack<coding::SerialThreads>(frame, memory);
}

/// Writes the `size` bytes at `data`. If the packed bytes are malformed it throws `Cause::damaged`,
/// with `data` partly written.
inline void unpack_frame(const Frame& frame) {
  const auto fail_with = [&](const char* reason) {
    fail(Cause::damaged, "unpack " + format_size(frame.packed_size) + " to " +
                             format_size(frame.size) + ": " + reason);
  };
  coding::UnpackingMemory memory;
  switch (coding::unpack<coding::SerialThreads>(frame, memory)) {
    case coding::Damage::none: return;
    case coding::Damage::sizes: return fail_with("no frame has these sizes");
    case coding::Damage::directory: return fail_with("the directory is damaged");
    case coding::Damage::tile: return fail_with("a tile is damaged");
  }
}

}  // namespace vmm::detail
