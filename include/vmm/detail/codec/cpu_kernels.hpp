#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "vmm/detail/codec/digest.hpp"
#include "vmm/detail/codec/layer_unpacking.hpp"
#include "vmm/detail/codec/packing.hpp"
#include "vmm/kernels.hpp"

namespace vmm::detail {

/// The kernels for a device whose memory the CPU can reach. `Launch` queues a task on a stream.
template <void (*Launch)(void* stream, std::function<void()> task)>
Kernels cpu_kernels() {
  Kernels kernels;
  kernels.load = [] {};
  kernels.digest = [](Frame* frames, std::size_t count, const DigestKey& key, void* stream) {
    Launch(stream, [=] {
      for (Frame& frame : std::span{frames, count}) {
        frame.digest = digest_of(key, {frame.data, frame.size});
      }
    });
  };
  kernels.measure = [](Frame* frames, std::size_t count, void* stream) {
    Launch(stream, [=] {
      for (Frame& frame : std::span{frames, count}) measure_frame(frame);
    });
  };
  kernels.pack = [](Frame* frames, std::size_t count, PackedOn /*unused*/, void* stream) {
    Launch(stream, [=] {
      for (Frame& frame : std::span{frames, count}) {
        if (!pack_frame(frame)) frame.packed_size = coding_failed;
      }
    });
  };
  kernels.unpack = [](Frame* frames, std::size_t count, PackedOn /*unused*/, void* stream) {
    Launch(stream, [=] {
      coding::UnpackingMemory memory;
      for (Frame& frame : std::span{frames, count}) {
        const coding::Damage damage = coding::unpack<coding::SerialThreads>(frame, memory);
        if (damage != coding::Damage::none) frame.packed_size = coding_failed;
      }
    });
  };
  kernels.unpack_layer = [](const LayerUnpacking& job, void* stream) {
    Launch(stream, [job] {
      coding::UnpackingMemory memory;
      for (std::size_t i = 0; i < job.count; ++i) {
        coding::unpack_layer_frame<coding::SerialThreads>(job, i, memory);
      }
    });
  };
  return kernels;
}

}  // namespace vmm::detail
