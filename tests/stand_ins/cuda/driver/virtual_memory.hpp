#pragma once

// All of this needs the driver's lock.

#include <cuda.h>

#include <memory>

#include "stand_ins/cuda/driver/physical_memory.hpp"

namespace vmm::cuda_stand_in {

CUmemGenericAllocationHandle add_handle(std::shared_ptr<PhysicalMemory> memory);

/// Refuses a handle that is unknown, or was released as often as it was given out.
const std::shared_ptr<PhysicalMemory>& memory_of(CUmemGenericAllocationHandle handle);

}  // namespace vmm::cuda_stand_in
