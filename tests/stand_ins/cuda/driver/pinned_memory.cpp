#include <sys/mman.h>

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"

namespace vmm::cuda_stand_in {
namespace {

void add_host_memory(void* data, std::size_t size, Allocation::Kind kind, unsigned flags) {
  allocations()[detail::address_of(data)] = {.kind = kind,
                                             .size = size,
                                             .device = current_device(),
                                             .context = &current_context(),
                                             .flags = flags};
}

/// The calls for host memory also take a handle's mapping, if the device has access to it.
const AddressSpace::Mappings::value_type* accessible_mapping_at(const void* data) {
  const int device = current_device();
  const auto* mapping = address_space().mapping_at(detail::address_of(data));
  const bool is_it = mapping != nullptr && mapping->second.handle != 0 &&
                     mapping->second.access_of(device) != Access::none;
  return is_it ? mapping : nullptr;
}

const Allocation& allocation_holding(const void* data) {
  const auto* found = allocation_at(detail::address_of(data));
  require(found != nullptr);
  return found->second;
}

}  // namespace

extern "C" {

CUresult cuMemHostAlloc(void** data, std::size_t size, unsigned flags) {
  return serve([&] {
    current_context();
    require_capture_mode_allows();
    require(data != nullptr && flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED);
    *data = nullptr;
    if (size == 0) return;
    // Populated, because pinned memory is resident.
    void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    add_host_memory(pages, size, Allocation::Kind::pinned, flags);
    *data = pages;
  });
}

CUresult cuMemAllocHost(void** data, std::size_t size) { return cuMemHostAlloc(data, size, 0); }

CUresult cuMemFreeHost(void* data) {
  return serve([&](DriverLock& lock) {
    require_no_destroyed_context();
    require_capture_mode_allows();
    if (data == nullptr) return;
    require(allocation_from(detail::address_of(data)).kind == Allocation::Kind::pinned);
    wait_and_free(detail::address_of(data), lock);
  });
}

CUresult cuMemHostRegister(void* data, std::size_t size, unsigned flags) {
  return serve([&] {
    current_context();
    require_capture_mode_allows();
    const CUdeviceptr address = detail::address_of(data);
    require(data != nullptr && size != 0 && !address_space().contains(address));
    require(flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY);
    require(!overlaps(allocations(), address, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    add_host_memory(data, size, Allocation::Kind::registered, flags & CU_MEMHOSTREGISTER_PORTABLE);
  });
}

CUresult cuMemHostUnregister(void* data) {
  return serve([&](DriverLock& lock) {
    require_no_destroyed_context();
    require_capture_mode_allows();
    const CUdeviceptr address = detail::address_of(data);
    const auto* mapping = address_space().mapping_at(address);
    require(data != nullptr && (mapping == nullptr || mapping->second.handle == 0));
    require(allocation_at(address) != nullptr, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    require(allocation_from(address).kind == Allocation::Kind::registered);
    wait_and_free(address, lock);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned flags) {
  return serve([&] {
    require(flags == 0);
    if (const auto* mapping = accessible_mapping_at(data)) return store(address, mapping->first);
    require(allocation_holding(data).is_host_memory());
    store(address, detail::address_of(data));
  });
}

CUresult cuMemHostGetFlags(unsigned* flags, void* data) {
  return serve([&] {
    if (accessible_mapping_at(data) != nullptr) {
      return store(flags, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    }
    const Allocation& allocation = allocation_holding(data);
    require(allocation.is_host_memory() || allocation.kind == Allocation::Kind::managed);
    store(flags, allocation.flags | CU_MEMHOSTALLOC_DEVICEMAP);
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
