// Memory that is not virtual: `hipMalloc` and registered host memory.

#include "stand_ins/hip/plain_memory.hpp"

#include "stand_ins/hip/streams.hpp"

namespace vmm::stand_in {
namespace {

/// Waits for the device of the block that starts at `address`, and forgets the block.
std::size_t retire_plain(void* address, hipMemoryType type, hipError_t if_unknown,
                         RuntimeLock& lock) {
  require_capture_mode_allows();
  auto* const start = static_cast<std::byte*>(address);
  const auto* entry = entry_around(plain_memory(), start);
  require(entry != nullptr && entry->first == start &&
              (entry->second.charge != nullptr) == (type == hipMemoryTypeDevice),
          if_unknown);
  const std::size_t size = entry->second.size;
  await(ends_of(entry->second.device, Streams::all), lock);
  plain_memory().erase(start);
  return size;
}

}  // namespace

extern "C" {

hipError_t hipMalloc(void** address, std::size_t size) {
  return serve(__func__, [&](RuntimeLock&) {
    require(address != nullptr);
    require_capture_mode_allows();
    *address = nullptr;
    if (size == 0) return;
    const int device = this_thread().device;
    auto charge = std::make_unique<DeviceCharge>(device, size);
    std::byte* data =
        detail::map_aligned(detail::round_up(size, small_page), small_page, PROT_READ | PROT_WRITE);
    plain_memory().emplace(data, Plain{size, device, std::move(charge)});
    *address = data;
  });
}

hipError_t hipFree(void* address) {
  return serve(__func__, [&](RuntimeLock& lock) {
    if (address == nullptr) return;
    ::munmap(address, retire_plain(address, hipMemoryTypeDevice, hipErrorInvalidValue, lock));
  });
}

hipError_t hipHostRegister(void* address, std::size_t size, unsigned /*flags*/) {
  return serve(__func__, [&](RuntimeLock&) {
    require_capture_mode_allows();
    require(address != nullptr && size != 0 && entry_around(reservations(), address) == nullptr);
    require(!is_doomed(controls().failing_registration),
            profile().explains_registration ? hipErrorOutOfMemory : hipErrorInvalidValue);
    if (entry_around(plain_memory(), address) != nullptr) {
      require(!profile().explains_registration, hipErrorHostMemoryAlreadyRegistered);
      crash("the memory is registered already, and this version would not notice");
    }
    plain_memory().emplace(static_cast<std::byte*>(address), Plain{size, this_thread().device});
  });
}

hipError_t hipHostUnregister(void* address) {
  return serve(__func__, [&](RuntimeLock& lock) {
    require(address != nullptr);
    retire_plain(address, hipMemoryTypeHost, hipErrorHostMemoryNotRegistered, lock);
  });
}

hipError_t hipHostGetDevicePointer(void** view, void* address, unsigned flags) {
  return serve(__func__, [&](RuntimeLock&) {
    require(view != nullptr && flags == 0 && entry_around(plain_memory(), address) != nullptr);
    *view = address;
  });
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* address) {
  return serve(__func__, [&](RuntimeLock&) {
    require(attributes != nullptr && address != nullptr);
    *attributes = {};
    attributes->type = hipMemoryTypeUnregistered;
    attributes->device = hipInvalidDeviceId;
    if (const auto* mapping = mapping_around(address)) {
      attributes->type =
          mapping->second.memory->is_on_host ? hipMemoryTypeHost : hipMemoryTypeDevice;
      attributes->device = mapping->second.memory->device;
    } else if (const auto* plain = entry_around(plain_memory(), address)) {
      attributes->type = plain->second.charge ? hipMemoryTypeDevice : hipMemoryTypeHost;
      attributes->device = plain->second.device;
    }
  });
}

}  // extern "C"
}  // namespace vmm::stand_in
