#pragma once

#include <cstddef>
#include <cstdlib>
#include <string>

#include "vmm/size.hpp"

namespace vmm::cuda_stand_in {

inline constexpr int max_devices = 8;

inline std::size_t number_from_environment(const char* name, std::size_t otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as the real driver does.
  return text != nullptr && *text != '\0' ? std::stoull(text) : otherwise;
}

/// Apart from `Settings`, because NVML reports it before the driver is initialised.
inline int configured_device_count() {
  const std::size_t count = number_from_environment("VMM_CUDA_STAND_IN_DEVICES", 1);
  return count < max_devices ? static_cast<int>(count) : max_devices;
}

/// Read from the environment once, after the driver is initialised.
struct Settings {
  int device_count = configured_device_count();
  std::size_t capacity = number_from_environment("VMM_CUDA_STAND_IN_MIB", 4096) * 1_MiB;
  std::size_t context_bytes = number_from_environment("VMM_CUDA_STAND_IN_CONTEXT_MIB", 0) * 1_MiB;
  const char* shared_file =
      std::getenv("VMM_CUDA_STAND_IN_SHARED");  // NOLINT(concurrency-mt-unsafe)
  bool supports_rdma = number_from_environment("VMM_CUDA_STAND_IN_RDMA", 1) != 0;
  bool supports_checkpoints = number_from_environment("VMM_CUDA_STAND_IN_CHECKPOINTS", 1) != 0;
  bool lists_processes = number_from_environment("VMM_CUDA_STAND_IN_LISTS_PROCESSES", 1) != 0;
  bool reuses_addresses = number_from_environment("VMM_CUDA_STAND_IN_REUSE_ADDRESSES", 0) != 0;
};

inline const Settings& settings() {
  static const Settings values;
  return values;
}

}  // namespace vmm::cuda_stand_in
