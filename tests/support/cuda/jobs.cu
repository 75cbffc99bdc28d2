#include <cuda_runtime.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "support/job.hpp"
#include "support/pattern.hpp"
#include "support/work.hpp"
#include "vmm/coding/gpu_kernels.cuh"

namespace vmm::test {
namespace {

// Streams that share one of the 8 default hardware queues wait for each other's gates.
// NOLINTNEXTLINE(concurrency-mt-unsafe): before main.
[[maybe_unused]] const int more_queues = ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

void expect_cuda(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error{call + (": " + std::string{cudaGetErrorName(result)})};
}

__device__ std::byte pattern_byte(std::uint64_t seed, std::size_t i) {
  return static_cast<std::byte>(pattern_word(seed, i / 8) >> (i % 8 * 8));
}

__device__ std::uint64_t device_nanoseconds() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void write_job(Job job) {
  const std::size_t step = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < job.size;
       i += step) {
    job.data[i] = pattern_byte(job.seed, i);
  }
}

/// One block, so that a check counts once.
__global__ void check_job(Job job) {
  bool wrong = false;
  for (std::size_t i = threadIdx.x; i < job.size; i += blockDim.x) {
    if (job.data[i] != pattern_byte(job.seed, i)) wrong = true;
  }
  wrong = __syncthreads_or(wrong ? 1 : 0) != 0;
  if (threadIdx.x != 0) return;
  if (wrong) atomicAdd(&job.signal->wrong, 1U);
  atomicAdd(&job.signal->finished, 1U);
}

__global__ void wait_job(Job job) {
  volatile Signal* signal = job.signal;
  for (const std::uint64_t start = device_nanoseconds();
       device_nanoseconds() - start < job.nanoseconds;) {
    if (signal != nullptr && signal->open != 0) return;
  }
  if (signal != nullptr) signal->expired = 1;
}

/// `job.data` is null.
__global__ void fault_job(Job job) { *job.data = std::byte{1}; }

}  // namespace

/// A kernel is loaded at its first launch, and that can wait for a gate. So all are loaded here.
Signal* start_backend(std::size_t count) {
  for (void (*kernel)(Job) : {write_job, check_job, wait_job, fault_job}) {
    cudaFuncAttributes attributes{};
    expect_cuda(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
  }
  Signal* signals = nullptr;
  expect_cuda(cudaMallocHost(&signals, count * sizeof(Signal)), "cudaMallocHost");
  std::uninitialized_value_construct_n(signals, count);
  // The first launch of each may also resize the device's local memory, which waits likewise.
  write_job<<<1, 1>>>(Job{});
  check_job<<<1, 1>>>(Job{.signal = signals});
  wait_job<<<1, 1>>>(Job{});
  expect_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  *signals = {};
  return signals;
}

std::uint64_t gate_seconds() { return 3; }

void enqueue(NativeStream stream, const Job& job) {
  switch (job.kind) {
    case Job::Kind::write: write_job<<<128, 256, 0, stream>>>(job); break;
    case Job::Kind::check: check_job<<<1, 1024, 0, stream>>>(job); break;
    case Job::Kind::wait: wait_job<<<1, 1, 0, stream>>>(job); break;
    case Job::Kind::fault: fault_job<<<1, 1, 0, stream>>>(job); break;
  }
  expect_cuda(cudaGetLastError(), "a launch");
}

Replay capture(NativeStream stream, const std::function<void()>& record) {
  prepare_work();
  expect_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "begin a capture");
  cudaGraph_t graph = nullptr;
  try {
    record();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    static_cast<void>(cudaGetLastError());
    throw;
  }
  expect_cuda(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
  cudaGraphExec_t made = nullptr;
  const cudaError_t result = cudaGraphInstantiate(&made, graph);
  cudaGraphDestroy(graph);
  expect_cuda(result, "cudaGraphInstantiate");
  const std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>> exec{made, cudaGraphExecDestroy};
  return
      [exec](NativeStream on) { expect_cuda(cudaGraphLaunch(exec.get(), on), "cudaGraphLaunch"); };
}

Kernels backend_kernels() { return gpu_kernels(); }

}  // namespace vmm::test
