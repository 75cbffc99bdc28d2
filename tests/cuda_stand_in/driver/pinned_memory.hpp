#pragma once

#include <cuda.h>

#include <cstddef>

namespace vmm::cuda_stand_in {

/// Whether a range of host memory is pinned. Refuses one that runs past its registration.
bool is_pinned(CUdeviceptr address, std::size_t size);

}  // namespace vmm::cuda_stand_in
