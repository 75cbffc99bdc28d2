#pragma once

#include <cuda_runtime.h>

#include <fstream>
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
  std::ifstream status{"/proc/self/status"};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmRSS:")) return 1024 * std::stod(line.substr(line.find(':') + 1));
  }
  throw std::runtime_error("/proc/self/status has no VmRSS");
}

}  // namespace bench
