#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "cuda_pinned.hpp"
#include "harness.hpp"
#include "model.cuh"

namespace bench {

enum class Direction { to_host, to_device, both };

/// Times plain copies between the device and pinned memory: L in one direction, and L2 in both.
class Link {
 public:
  /// Holds `capacity` random bytes on each side. A longer copy goes over them again.
  Link(const Device& device, std::size_t capacity)
      : capacity_(capacity), host_(device, capacity), outwards_(device), inwards_(device) {
    std::byte* data = nullptr;
    check(cudaMalloc(&data, capacity));
    device_.reset(data);
    visit({Bytes{data, capacity}}, Data::random, Step::write);
    device.copy(host_.data(), data, capacity);
    device.copy(data, host_.data(), capacity);
  }

  /// The seconds that a copy of `size` bytes takes now.
  double measure(Direction direction, std::size_t size) {
    // Both sides hold the same bytes. Two copies at once start in different halves.
    const std::size_t step = direction == Direction::both ? capacity_ / 2 : capacity_;
    check(cudaDeviceSynchronize());
    const double seconds = seconds_of([&] {
      for (std::size_t done = 0; done < size; done += step) {
        const std::size_t bytes = std::min(step, size - done);
        if (const std::size_t at = done % capacity_; direction != Direction::to_device) {
          check(cudaMemcpyAsync(host_.data() + at, device_.get() + at, bytes,
                                cudaMemcpyDeviceToHost, outwards_));
        }
        if (const std::size_t at = (done + step) % capacity_; direction != Direction::to_host) {
          check(cudaMemcpyAsync(device_.get() + at, host_.data() + at, bytes,
                                cudaMemcpyHostToDevice, inwards_));
        }
      }
      check(cudaDeviceSynchronize());
    });
    if (size == capacity_) whole_copies_[direction].add(seconds);
    return seconds;
  }

  /// Gives a row for each direction in which all of the capacity was copied.
  void report(Harness& harness) const {
    const std::string size = vmm::format_size(capacity_);
    for (const auto& [direction, samples] : whole_copies_) {
      harness.reference_row(direction == Direction::both      ? "L2: " + size + " each way at once"
                            : direction == Direction::to_host ? "L: " + size + " to the host"
                                                              : "L: " + size + " to the device",
                            samples, ms);
    }
  }

 private:
  struct Free {
    void operator()(std::byte* data) const { cudaFree(data); }
  };

  std::size_t capacity_;
  Pinned host_;
  std::unique_ptr<std::byte, Free> device_;
  vmm::Stream<vmm::Cuda> outwards_;
  vmm::Stream<vmm::Cuda> inwards_;
  std::map<Direction, Samples> whole_copies_;
};

}  // namespace bench
