#pragma once

#include <cstddef>
#include <memory>

#include "stand_ins/hip/addresses.hpp"

namespace vmm::stand_in {

/// Memory from `hipMalloc`, or registered host memory.
struct Plain {
  std::size_t size = 0;
  int device = 0;
  std::unique_ptr<DeviceCharge> charge = {};  ///< Empty for host memory.
};

inline RangeMap<Plain>& plain_memory() { return immortal<RangeMap<Plain>>(); }

}  // namespace vmm::stand_in
