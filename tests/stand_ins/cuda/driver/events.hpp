#pragma once

#include "stand_ins/cuda/driver/contexts.hpp"

namespace vmm::cuda_stand_in {

/// It needs the driver's lock.
void destroy_events_of(const CUctx_st& context);

}  // namespace vmm::cuda_stand_in
