#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <utility>

#include "vmm/coding/digest.hpp"
#include "vmm/coding/packing.hpp"
#include "vmm/kernels.hpp"

namespace vmm::detail {

/// The kernels as plain functions, for a device whose memory the CPU can reach. `Launch` queues one
/// on a stream.
template <void (*Launch)(void* stream, std::function<void()> task)>
Kernels cpu_kernels() {
  static constexpr auto for_each = [](auto* frames, std::size_t count, void* stream, auto step) {
    Launch(stream, [=] {
      for (auto& frame : std::span{frames, count}) step(frame);
    });
  };
  Kernels kernels;
  kernels.load = [] {};
  kernels.digest = [](Frame* frames, std::size_t count, const DigestKey& key, void* stream) {
    for_each(frames, count, stream,
             [key](Frame& frame) { frame.digest = digest_of(key, {frame.data, frame.size}); });
  };
  kernels.measure = [](Frame* frames, std::size_t count, void* stream) {
    for_each(frames, count, stream, measure_frame);
  };
  kernels.pack = [](const Frame* frames, std::size_t count, void* stream) {
    for_each(frames, count, stream, pack_frame);
  };
  kernels.unpack = [](const Frame* frames, std::size_t count, void* stream) {
    for_each(frames, count, stream, unpack_frame);
  };
  return kernels;
}

template <class Queue>
void push_to(void* stream, std::function<void()> task) {
  static_cast<Queue>(stream)->push(std::move(task));
}

/// The kernels that come with a backend: only one whose streams run plain functions has any.
template <class B>
Kernels built_in_kernels() {
  if constexpr (requires(typename B::Stream stream) { stream->push(std::function<void()>{}); }) {
    return cpu_kernels<push_to<typename B::Stream>>();
  } else {
    return {};
  }
}

}  // namespace vmm::detail
