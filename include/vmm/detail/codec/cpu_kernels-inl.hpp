#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/codec/cpu_kernels.hpp"
#include "vmm/detail/codec/digest.hpp"
#include "vmm/detail/codec/packing.hpp"

namespace vmm::detail {

VMM_INLINE std::function<void()> digest_task(Frame* frames, std::size_t count,
                                             const DigestKey& key) {
  return [=] {
    for (Frame& frame : std::span{frames, count}) {
      frame.digest = digest_of(key, {frame.data, frame.size});
    }
  };
}

VMM_INLINE std::function<void()> measure_task(Frame* frames, std::size_t count) {
  return [=] {
    for (Frame& frame : std::span{frames, count}) measure_frame(frame);
  };
}

VMM_INLINE std::function<void()> pack_task(Frame* frames, std::size_t count) {
  return [=] {
    for (Frame& frame : std::span{frames, count}) {
      if (!pack_frame(frame)) frame.packed_size = coding_failed;
    }
  };
}

VMM_INLINE std::function<void()> unpack_task(Frame* frames, std::size_t count) {
  return [=] {
    coding::UnpackingMemory memory;
    for (Frame& frame : std::span{frames, count}) {
      const coding::Damage damage = coding::unpack<coding::SerialThreads>(frame, memory);
      if (damage != coding::Damage::none) frame.packed_size = coding_failed;
    }
  };
}

}  // namespace vmm::detail
