#include <hip/hip_runtime.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "support/hip/device_jobs.hpp"
#include "support/pattern.hpp"
#include "vmm/coding/gpu_kernels.cuh"

namespace vmm::test {
namespace {

// Streams that share one of the 4 default hardware queues wait for each other's gates.
[[maybe_unused]] const int more_queues = ::setenv("GPU_MAX_HW_QUEUES", "16", 0);

int wall_clock_khz = 0;

void expect(hipError_t result) {
  if (result != hipSuccess) throw std::runtime_error{hipGetErrorString(result)};
}

__device__ std::byte pattern_byte(std::uint64_t seed, std::size_t i) {
  return static_cast<std::byte>(pattern_word(seed, i / 8) >> (i % 8 * 8));
}

__device__ void run_write(const Job& job) {
  const std::size_t step = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < job.size;
       i += step) {
    job.data[i] = pattern_byte(job.seed, i);
  }
}

__device__ void run_check(const Job& job) {
  int wrong = 0;
  for (std::size_t i = threadIdx.x; i < job.size; i += blockDim.x) {
    if (job.data[i] != pattern_byte(job.seed, i)) wrong = 1;
  }
  wrong = __syncthreads_or(wrong);
  if (threadIdx.x != 0) return;
  if (wrong != 0) atomicAdd_system(&job.signal->wrong, 1U);
  atomicAdd_system(&job.signal->finished, 1U);
}

__device__ void run_wait(const Job& job, long long ticks) {
  volatile Signal* signal = job.signal;
  for (const long long start = wall_clock64(); wall_clock64() - start < ticks;) {
    if (signal != nullptr && signal->open != 0) return;
  }
  if (signal != nullptr) signal->expired = 1;
}

/// One kernel for all kinds, so that none is loaded late, behind a gate.
__global__ void run_job(Job job, long long ticks) {
  switch (job.kind) {
    case Job::Kind::write: return run_write(job);
    case Job::Kind::check: return run_check(job);
    case Job::Kind::wait: return run_wait(job, ticks);
    case Job::Kind::fault: *job.data = std::byte{1};  // It is null.
  }
}

void launch_job(NativeStream stream, const Job& job) {
  const bool alone = job.kind == Job::Kind::wait || job.kind == Job::Kind::fault;
  detail::coding::gpu::launch(run_job,
                              {.operation = "run a job",
                               .blocks = job.kind == Job::Kind::write ? 128U : 1U,
                               .threads = alone ? 1U : 1024U,
                               .stream = stream},
                              job,
                              static_cast<long long>(job.nanoseconds) * wall_clock_khz / 1'000'000);
}

Signal* start_device(std::size_t count) {
  expect(hipDeviceGetAttribute(&wall_clock_khz, hipDeviceAttributeWallClockRate, 0));
  void* memory = nullptr;
  expect(hipHostMalloc(&memory, count * sizeof(Signal), hipHostMallocCoherent));
  auto* signals = static_cast<Signal*>(memory);
  std::uninitialized_value_construct_n(signals, count);
  launch_job(nullptr, {});
  expect(hipDeviceSynchronize());
  return signals;
}

}  // namespace

Jobs device_jobs() { return {start_device, launch_job, 3, gpu_kernels()}; }

}  // namespace vmm::test
