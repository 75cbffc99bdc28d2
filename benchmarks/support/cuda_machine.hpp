#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <stdexcept>
#include <string>
#include <thread>

#include "vmm/backend/cuda.hpp"
#include "vmm/device.hpp"

namespace bench {

using Device = vmm::Device<vmm::Cuda>;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline void check(CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error("driver error " + std::to_string(status));
}

inline std::string hardware() {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, 0));
  return gpu.name + (", " + std::to_string(std::thread::hardware_concurrency())) + " CPU threads";
}

/// The host memory that the kernel counts for this process.
inline double process_bytes() {
  using namespace vmm::detail;
  const std::string status = read_kernel_file("/proc/self/status");
  return 1024 * static_cast<double>(number_in(field_of(status, "VmRSS:\t")).value());
}

}  // namespace bench
