#pragma once

#include <cuda.h>

namespace vmm::cuda_stand_in {

/// Stands in the place of a device's ordinal for memory that lies on the host.
inline constexpr int on_host = -1;

void require_device(int ordinal, CUresult otherwise = CUDA_ERROR_INVALID_DEVICE);

/// The ordinal of a location's device, or `on_host`.
int device_at(CUmemLocation location, CUresult if_no_device = CUDA_ERROR_INVALID_DEVICE);

/// Refuses a board that this process cannot see.
int ordinal_of_board(int board);

/// Whether two different devices can be given access to each other's memory.
bool are_peers(int device, int other);

bool supports_multicast();

}  // namespace vmm::cuda_stand_in
