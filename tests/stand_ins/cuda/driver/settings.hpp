#pragma once

#include <cstddef>

#include "stand_ins/cuda/driver/boards.hpp"
#include "vmm/size.hpp"

namespace vmm::cuda_stand_in {

/// Read from the environment once, after the driver is initialised.
struct Settings {
  VisibleBoards visible = visible_boards();
  int device_count = visible.count;
  std::size_t capacity = number_from_environment("VMM_CUDA_STAND_IN_MIB", 4096) * 1_MiB;
  std::size_t context_bytes = number_from_environment("VMM_CUDA_STAND_IN_CONTEXT_MIB", 0) * 1_MiB;
  const char* shared_file = text_from_environment("VMM_CUDA_STAND_IN_SHARED");
  bool supports_rdma = number_from_environment("VMM_CUDA_STAND_IN_RDMA", 1) != 0;
  bool supports_checkpoints = number_from_environment("VMM_CUDA_STAND_IN_CHECKPOINTS", 1) != 0;
  bool supports_peers = number_from_environment("VMM_CUDA_STAND_IN_PEERS", 1) != 0 && !uses_mig();
  bool supports_context_events =
      number_from_environment("VMM_CUDA_STAND_IN_CONTEXT_EVENTS", 1) != 0;
  bool lists_processes = number_from_environment("VMM_CUDA_STAND_IN_LISTS_PROCESSES", 1) != 0;
  bool reuses_addresses = number_from_environment("VMM_CUDA_STAND_IN_REUSE_ADDRESSES", 0) != 0;
};

inline const Settings& settings() {
  static const Settings values;
  return values;
}

inline int board_of(int device) {
  return settings().visible.boards.at(static_cast<std::size_t>(device));
}

}  // namespace vmm::cuda_stand_in
