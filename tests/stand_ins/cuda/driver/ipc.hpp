#pragma once

// All of this needs the driver's lock.

#include <cuda.h>
#include <sys/types.h>

#include <cstddef>

#include "vmm/detail/backend/host_memory.hpp"

namespace vmm::cuda_stand_in {

/// What another process needs to map an allocation. The driver's opaque handles hold it.
struct SharedAllocation {
  struct FilePages {
    int fd = -1;
    off_t offset = 0;
    off_t size = 0;
  };

  pid_t process = 0;
  int board = 0;
  FilePages pages;         ///< Of the whole mappings that it lies in.
  std::size_t offset = 0;  ///< In those pages.
  std::size_t size = 0;
  unsigned long long buffer_id = 0;
};

/// Describes the allocation that holds `address`.
SharedAllocation share_allocation(CUdeviceptr address);

/// Returns the allocation's address in this process. `unmap_around` undoes it.
CUdeviceptr map_shared_allocation(const SharedAllocation& shared);

/// From now on, the handle of this allocation cannot be opened.
void withdraw_ipc_handle(unsigned long long buffer_id);

/// Unmaps what `cuIpcOpenMemHandle` has mapped, however often it was opened.
void close_opened_memory(CUdeviceptr address);

}  // namespace vmm::cuda_stand_in
