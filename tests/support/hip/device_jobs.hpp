#pragma once

#include "support/job.hpp"
#include "vmm/kernels.hpp"

namespace vmm::test {

/// One way to run the tests' work.
struct Jobs {
  Signal* (*start)(std::size_t count);
  void (*enqueue)(NativeStream stream, const Job& job);
  std::uint64_t gate_seconds;
  Kernels kernels;
};

/// As kernels, for an AMD GPU. It is defined only where a HIP compiler built device_jobs.hip.
Jobs device_jobs();

}  // namespace vmm::test
