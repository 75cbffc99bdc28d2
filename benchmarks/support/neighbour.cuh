#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <future>
#include <stop_token>
#include <thread>
#include <utility>

#include "cuda_pinned.hpp"
#include "harness.hpp"
#include "model.cuh"

namespace bench {

static __global__ void spin(std::uint64_t nanoseconds) {
  const auto now = [] {
    std::uint64_t time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  for (const std::uint64_t start = now(); now() - start < nanoseconds;) {
  }
}

/// Stands for another model that decodes on the same GPU. Each step is a small copy to the device,
/// a kernel of 2 ms, and a small copy back.
class Neighbour {
 public:
  explicit Neighbour(const Device& device)
      : allocator_(device), host_(device, 2_MiB), stream_(device) {
    Samples steps;
    for (int i = 0; i < 21; ++i) steps.time([&] { step(); });
    usual_step_ = steps.median();
  }

  /// Takes steps on another thread during `work`, and returns by how many seconds the longest one
  /// was longer than usual.
  template <class Work>
  double longest_stall_during(const Work& work) {
    std::packaged_task<double(std::stop_token)> steps{[this](const std::stop_token& stop) {
      double seconds = usual_step_;
      while (!stop.stop_requested()) seconds = std::max(seconds, seconds_of([&] { step(); }));
      return seconds;
    }};
    std::future<double> longest = steps.get_future();
    std::jthread thread{std::move(steps)};
    work();
    thread.request_stop();
    return longest.get() - usual_step_;
  }

 private:
  void step() const {
    stream_.copy(tokens_.data(), host_.data(), tokens_.size());
    spin<<<1, 1, 0, stream_>>>(2'000'000);
    check(cudaGetLastError());
    stream_.copy(host_.data(), tokens_.data(), 64);
    stream_.synchronize();
  }

  vmm::VmmAllocator<vmm::Cuda> allocator_;
  vmm::Buffer tokens_ = allocator_.allocate(64_KiB);
  Pinned host_;
  vmm::Stream<vmm::Cuda> stream_;
  double usual_step_ = 0;
};

}  // namespace bench
