#include <sys/mman.h>

#include "cuda_stand_in/driver/address_space.hpp"
#include "cuda_stand_in/driver/allocations.hpp"
#include "cuda_stand_in/driver/captures.hpp"

namespace vmm::cuda_stand_in {
namespace {

void add_host_memory(void* data, std::size_t size, Allocation::Kind kind, unsigned flags) {
  allocations()[detail::address_of(data)] = {.kind = kind,
                                             .size = size,
                                             .device = current_device(),
                                             .context = &current_context(),
                                             .flags = flags | CU_MEMHOSTALLOC_DEVICEMAP};
}

const Allocation& host_memory_at(const void* data) {
  current_context();
  const auto* found = allocation_at(detail::address_of(data));
  require(found != nullptr && found->second.is_host_memory());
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
    current_context();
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
    current_context();
    require_capture_mode_allows();
    const CUdeviceptr address = detail::address_of(data);
    require(data != nullptr);
    require(allocation_at(address) != nullptr, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    require(allocation_from(address).kind == Allocation::Kind::registered);
    wait_and_free(address, lock);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned flags) {
  return serve([&] {
    host_memory_at(data);
    require(flags == 0);
    store(address, detail::address_of(data));
  });
}

CUresult cuMemHostGetFlags(unsigned* flags, void* data) {
  return serve([&] { store(flags, host_memory_at(data).flags); });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
