#pragma once

// Memory whose address the driver chose, or that the program registered: all but what `cuMemMap`
// maps. All of this needs the driver's lock.

#include <cuda.h>

#include <cstddef>
#include <map>
#include <memory>

#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/contexts.hpp"
#include "stand_ins/cuda/driver/physical_memory.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {

class Pool;

struct Allocation {
  /// `pinned` is host memory that the driver allocated, and `opened` another process's memory.
  enum class Kind { plain, managed, pinned, registered, opened, pooled, graph };

  Kind kind = Kind::plain;
  std::size_t size = 0;  ///< As asked for.
  int device = 0;
  CUcontext context = nullptr;  ///< The one that it ends with. Null for `pooled` and `graph`.
  std::shared_ptr<Pool> pool = {};
  unsigned flags = 0;  ///< Those of `cuMemHostAlloc`.
  unsigned long long buffer_id = next_id();
  bool syncs_memops = kind == Kind::managed;
  bool is_live = true;  ///< A graph's is only from a launch until it is freed.

  [[nodiscard]] bool is_host_memory() const {
    return kind == Kind::pinned || kind == Kind::registered;
  }
};

using Allocations = std::map<CUdeviceptr, Allocation>;

inline Allocations& allocations() { return immortal<Allocations>(); }

/// The allocation that holds `address`, or null.
Allocations::value_type* allocation_at(CUdeviceptr address);

/// Refuses unless an allocation starts at `address`.
Allocation& allocation_from(CUdeviceptr address, CUresult otherwise = CUDA_ERROR_INVALID_VALUE);

/// Maps `memory` at a new address, for its own device.
CUdeviceptr map_anywhere(const std::shared_ptr<PhysicalMemory>& memory);

/// Undoes `map_anywhere`, given any address in the mapping.
void unmap_around(CUdeviceptr address);

/// Frees an allocation that belongs to a context, once all of that context's work is done.
void wait_and_free(CUdeviceptr address, DriverLock& lock);

/// Ends a plain allocation at once. Its memory stays until `finish_frees` finds `done` reached.
void free_after(CUdeviceptr address, const Point& done);
void finish_frees();

void free_allocations_of(const CUctx_st& context);

}  // namespace vmm::cuda_stand_in
