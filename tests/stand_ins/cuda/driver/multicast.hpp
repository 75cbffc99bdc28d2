#pragma once

// All of this needs the driver's lock.

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {

/// If the memory is a multicast object, waits until all of its devices have been added.
void wait_for_multicast_team(const PhysicalMemory& memory, DriverLock& lock);

/// Where `write` writes to a multicast object, the result also writes to all memory bound to it.
Work with_multicast_writes(AddressRange written, Work write);

}  // namespace vmm::cuda_stand_in
