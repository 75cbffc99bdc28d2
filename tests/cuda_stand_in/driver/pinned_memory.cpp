#include "cuda_stand_in/driver/pinned_memory.hpp"

#include <sys/mman.h>

#include <map>

#include "cuda_stand_in/driver/address_space.hpp"
#include "cuda_stand_in/driver/captures.hpp"
#include "cuda_stand_in/driver/devices.hpp"
#include "cuda_stand_in/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

enum class Owner { caller, driver };

struct Pinned {
  std::size_t size = 0;
  Owner owner = Owner::caller;
};

auto& pinned_ranges() { return immortal<std::map<CUdeviceptr, Pinned>>(); }

/// Waits for the whole device first. Returns the range's size.
std::size_t unpin(void* data, Owner owner, CUresult if_unknown, DriverLock& lock) {
  require_capture_mode_allows();
  wait_for_device(current_device(), lock);
  const auto found = pinned_ranges().find(detail::address_of(data));
  require(found != pinned_ranges().end() && found->second.owner == owner, if_unknown);
  return pinned_ranges().extract(found).mapped().size;
}

}  // namespace

bool is_pinned(CUdeviceptr address, std::size_t size) {
  const auto found = find_containing(pinned_ranges(), address);
  if (found == pinned_ranges().end()) return false;
  require(size <= found->first + found->second.size - address);
  return true;
}

extern "C" {

CUresult cuMemHostAlloc(void** data, std::size_t size, unsigned /*flags*/) {
  return serve([&] {
    require_capture_mode_allows();
    // Populated, because pinned memory is resident.
    void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    pinned_ranges()[detail::address_of(pages)] = {size, Owner::driver};
    *data = pages;
  });
}

CUresult cuMemFreeHost(void* data) {
  return serve([&](DriverLock& lock) {
    ::munmap(data, unpin(data, Owner::driver, CUDA_ERROR_INVALID_VALUE, lock));
  });
}

CUresult cuMemHostRegister(void* data, std::size_t size, unsigned /*flags*/) {
  return serve([&] {
    require_capture_mode_allows();
    const CUdeviceptr address = detail::address_of(data);
    require(data != nullptr && size != 0 && !address_space().contains(address));
    require(!overlaps(pinned_ranges(), address, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    pinned_ranges()[address] = {size, Owner::caller};
  });
}

CUresult cuMemHostUnregister(void* data) {
  return serve([&](DriverLock& lock) {
    unpin(data, Owner::caller, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, lock);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned /*flags*/) {
  return serve([&] {
    require(is_pinned(detail::address_of(data), 1));
    *address = detail::address_of(data);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return serve([&] {
    const auto* mapping = address_space().mapping_at(address);
    require(mapping != nullptr || is_pinned(address, 1));
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<unsigned*>(value) =
          mapping != nullptr ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else {
      require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUDA_ERROR_NOT_SUPPORTED);
      *static_cast<int*>(value) = mapping != nullptr ? mapping->second.memory->device() : 0;
    }
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
