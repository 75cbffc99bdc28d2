#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include "vmm/kernels.hpp"

namespace vmm::detail {

// Each gives the work of the kernel of that name, as a plain function.
std::function<void()> digest_task(Frame* frames, std::size_t count, const DigestKey& key);
std::function<void()> measure_task(Frame* frames, std::size_t count);
std::function<void()> pack_task(Frame* frames, std::size_t count);
std::function<void()> unpack_task(Frame* frames, std::size_t count);

/// The kernels for a device whose memory the CPU can reach. `Launch` queues a task on a stream.
template <void (*Launch)(void* stream, std::function<void()> task)>
Kernels cpu_kernels() {
  Kernels kernels;
  kernels.load = [] {};
  kernels.digest = [](Frame* frames, std::size_t count, const DigestKey& key, void* stream) {
    Launch(stream, digest_task(frames, count, key));
  };
  kernels.measure = [](Frame* frames, std::size_t count, void* stream) {
    Launch(stream, measure_task(frames, count));
  };
  kernels.pack = [](Frame* frames, std::size_t count, void* stream) {
    Launch(stream, pack_task(frames, count));
  };
  kernels.unpack = [](Frame* frames, std::size_t count, void* stream) {
    Launch(stream, unpack_task(frames, count));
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
