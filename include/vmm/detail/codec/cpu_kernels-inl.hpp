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

VMM_INLINE std::function<void()> pack_task(const Frame* frames, std::size_t count) {
  return [=] {
    for (const Frame& frame : std::span{frames, count}) pack_frame(frame);
  };
}

VMM_INLINE std::function<void()> unpack_task(const Frame* frames, std::size_t count) {
  return [=] {
    for (const Frame& frame : std::span{frames, count}) unpack_frame(frame);
  };
}

}  // namespace vmm::detail
