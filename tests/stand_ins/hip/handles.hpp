#pragma once

#include <memory>

#include "stand_ins/hip/runtime.hpp"
#include "vmm/detail/backend/host_memory.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::stand_in {

/// Physical memory, which its handle and each of its mappings keep alive.
struct Physical {
  Physical() = default;
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  int device = 0;
  bool is_on_host = false;
  hipMemAllocationHandleType export_type = hipMemHandleTypeNone;
  detail::HostMemory::Handle pages;
  /// Empty if the pages lie in the file that all unshared memory has in common.
  detail::FileDescriptor own_file;
  /// Only there to use up a descriptor.
  detail::FileDescriptor ballast;
  /// Empty for host memory, and for an import, which its exporter pays for.
  std::shared_ptr<DeviceCharge> charge;
};

/// The smallest granularity.
inline constexpr std::size_t small_page = 4096;

std::shared_ptr<Physical> physical_of(hipMemGenericAllocationHandle_t handle);

}  // namespace vmm::stand_in
