#pragma once

#include <cstdint>

#include "shim/model/ranges.hpp"

namespace vmm::run {

/// What the program is told about memory that the shim has made in the driver's place.
struct Buffer {
  enum class Kind {
    plain,     ///< Of `cuMemAlloc` or `cuMemAllocPitch`.
    imported,  ///< Another process's plain memory.
    pooled,
    mapped,  ///< Of `cuMemMap`.
  };

  Kind kind = Kind::plain;
  Range range;
  std::uint64_t id = 0;
  int device = 0;
  /// The physical memory that it lies in. Small buffers have one together.
  Range block;
  std::uint64_t block_id = 0;
  CUcontext context = nullptr;  ///< Null if it outlives every context.
  CUmemoryPool pool = nullptr;
  bool synchronizes_copies = false;  ///< `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`.
  CUmemAllocationHandleType handle_types = CU_MEM_HANDLE_TYPE_NONE;  ///< Of a mapping's handle.
  bool is_rdma_capable = false;                                      ///< The same.
};

}  // namespace vmm::run
