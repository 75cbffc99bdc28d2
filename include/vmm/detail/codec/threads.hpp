#pragma once

// Packing is written once, as steps that `columns` threads take together. A `Threads` type runs
// those steps: `SerialThreads` on the CPU, and `gpu::BlockThreads` as the threads of a GPU block.
//
// Within a step, threads run in any order, so none may read what another writes. Between steps,
// every thread runs the same code on the same values, and only reads what the threads share.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "vmm/detail/codec/cell.hpp"

namespace vmm::detail::coding {

/// A `T` for each thread, indexed by thread. A step may use only its own thread's.
template <class Threads, class T>
using PerThread = typename Threads::template Storage<T>;

struct SerialThreads {
  template <class T>
  using Storage = T[columns];

  /// Calls `work(thread)` for each thread.
  template <class Work>
  static VMM_PORTABLE void step(Work work) {
    for (std::uint32_t thread = 0; thread < columns; ++thread) work(thread);
  }

  /// Replaces each value by the sum of those of the threads below it, and returns the sum of all.
  static VMM_PORTABLE std::uint32_t prefix_sum(Storage<std::uint32_t>& values) {
    std::uint32_t total = 0;
    for (std::uint32_t& value : values) {
      total += value;
      value = total - value;
    }
    return total;
  }

  /// The bits that are set in any thread's value.
  static VMM_PORTABLE std::uint32_t bitwise_or(const Storage<std::uint32_t>& values) {
    std::uint32_t bits = 0;
    for (const std::uint32_t value : values) bits |= value;
    return bits;
  }

  /// A step that copies `size` bytes to aligned host memory, and pads them there to whole cells.
  static VMM_PORTABLE void send(std::byte* host, const void* from, std::uint32_t size) {
    memcpy(host, from, size);
    memset(host + size, 0, padded(size) - size);
  }

  /// A step that copies `size` bytes from aligned host memory that is padded to whole cells.
  static VMM_PORTABLE void receive(void* to, const std::byte* host, std::uint32_t size) {
    memcpy(to, host, size);
  }
};

// Several threads may apply these two to one shared word in one step.

VMM_PORTABLE void shared_increment(std::uint32_t& word) {
#if VMM_DEVICE_PASS
  atomicAdd(&word, 1U);
#else
  ++word;
#endif
}

VMM_PORTABLE void shared_or(std::uint32_t& word, std::uint32_t bits) {
#if VMM_DEVICE_PASS
  atomicOr(&word, bits);
#else
  word |= bits;
#endif
}

}  // namespace vmm::detail::coding
