// The virtual memory management calls. Most need no context. All are legal during a capture.

#include "stand_ins/cuda/driver/virtual_memory.hpp"

#include <unistd.h>

#include <bit>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "stand_ins/cuda/controls.hpp"
#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/multicast.hpp"
#include "stand_ins/cuda/driver/pool.hpp"

namespace vmm::cuda_stand_in {
namespace {

struct Handle {
  std::shared_ptr<PhysicalMemory> memory;
  unsigned references = 0;
};

auto& all_handles() { return immortal<std::map<CUmemGenericAllocationHandle, Handle>>(); }

const AddressSpace::Mapping& program_mapping_at(CUdeviceptr address) {
  const auto* mapping = address_space().mapping_at(address);
  require(mapping != nullptr && mapping->second.handle != 0);
  return mapping->second;
}

int device_for(const CUmemAllocationProp* properties) {
  require(properties != nullptr && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  return device_at(properties->location);
}

void require_reachable(CUdeviceptr address, std::size_t size, int device) {
  address_space().require_no_driver_range(address, size);
  program_mapping_at(address);
  program_mapping_at(address + size - 1);
  for (CUdeviceptr at = address; at < address + size;) {
    const auto* mapping = address_space().mapping_at(at);
    at += mapping != nullptr ? mapping->second.size : granularity;
    const int owner = mapping != nullptr ? mapping->second.memory->device() : device;
    if (owner == device || owner == on_host) continue;
    require(device != on_host, CUDA_ERROR_NOT_SUPPORTED);
    require(are_peers(device, owner), CUDA_ERROR_INVALID_DEVICE);
  }
}

}  // namespace

CUmemGenericAllocationHandle add_handle(std::shared_ptr<PhysicalMemory> memory) {
  // The driver's handles are addresses on the heap. These look like that, but are never used again.
  static CUmemGenericAllocationHandle last = 0x5000'0000'0000;
  all_handles()[last += 16] = {std::move(memory), 1};
  return last;
}

const std::shared_ptr<PhysicalMemory>& memory_of(CUmemGenericAllocationHandle handle) {
  require(all_handles().contains(handle));
  return all_handles().at(handle).memory;
}

extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  return serve([&] {
    require(properties != nullptr && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    store(size, granularity);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return serve([&] {
    require_no_fault();
    const int device = device_for(properties);
    const MemoryProperties wanted{
        .shareable = properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE,
        .rdma = properties->allocFlags.gpuDirectRDMACapable != 0};
    require(handle != nullptr && size != 0 && size % granularity == 0 && flags == 0);
    require(!wanted.rdma || settings().supports_rdma, CUDA_ERROR_INVALID_DEVICE);
    if (wanted.shareable) require_descriptor_type(properties->requestedHandleTypes);
    if (device != on_host && size > capacity().free_bytes(device)) release_unused_memory();
    *handle = add_handle(std::make_shared<PhysicalMemory>(device, size, wanted));
    if (device == on_host) memory_of(*handle)->mark_unrestorable();
    memory_of(*handle)->compression = properties->allocFlags.compressionType;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return serve([&] {
    memory_of(handle);
    if (--all_handles().at(handle).references == 0) all_handles().erase(handle);
  });
}

/// It gives the value that the memory was mapped with, even if that has been released.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  return serve([&] {
    const AddressSpace::Mapping& mapping = program_mapping_at(detail::address_of(pointer));
    store(handle, mapping.handle);
    all_handles()[mapping.handle].memory = mapping.memory;
    ++all_handles()[mapping.handle].references;
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  return serve([&] {
    // This call alone still takes a released handle whose memory is mapped.
    const PhysicalMemory* mapped =
        all_handles().contains(handle) ? nullptr : address_space().memory_mapped_with(handle);
    const PhysicalMemory& memory = mapped != nullptr ? *mapped : *memory_of(handle);
    store(properties, {});
    properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties->location = memory.device() == on_host
                               ? CUmemLocation{CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}
                               : CUmemLocation{CU_MEM_LOCATION_TYPE_DEVICE, memory.device()};
    if (memory.properties().shareable) {
      properties->requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
    properties->allocFlags.compressionType = memory.compression;
    properties->allocFlags.gpuDirectRDMACapable = memory.properties().rdma ? 1 : 0;
  });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return serve([&] {
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const PhysicalMemory& memory = *memory_of(handle);
    require(memory.properties().shareable && descriptor != nullptr && flags == 0);
    *static_cast<int*>(descriptor) = detail::HostMemory::duplicate(memory.pages().fd);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return serve([&] {
    require(type != CU_MEM_HANDLE_TYPE_WIN32, CUDA_ERROR_NOT_SUPPORTED);
    require_descriptor_type(type);
    require(handle != nullptr);
    *handle = add_handle(PhysicalMemory::import(static_cast<int>(detail::address_of(descriptor))));
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t alignment,
                             CUdeviceptr hint, unsigned long long flags) {
  return serve([&] {
    require(size != 0 && size % granularity == 0 && std::popcount(alignment) <= 1 && flags == 0);
    // A hint is refused, and not ignored, if the range would end beyond the last address.
    require(hint == 0 || hint + size <= 1ULL << 47U, CUDA_ERROR_OUT_OF_MEMORY);
    require(address != nullptr && hint % granularity == 0);
    // Driver 580 refuses some large ranges whose hint is taken. Its rule is not known.
    require(hint == 0 || size < 1_GiB || !address_space().is_taken(hint, size),
            CUDA_ERROR_OUT_OF_MEMORY);
    *address = address_space().reserve(size, alignment, hint, Owner::program);
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return serve([&] {
    address_space().require_no_driver_range(address, size);
    address_space().unreserve(address, size);
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return serve([&](DriverLock& lock) {
    const std::shared_ptr<PhysicalMemory> memory = memory_of(handle);
    require(size != 0 && flags == 0);
    require(offset == 0 && size == memory->size(), CUDA_ERROR_NOT_SUPPORTED);
    wait_for_multicast_team(*memory, lock);
    address_space().require_no_driver_range(address, size);
    address_space().map(address, memory, handle);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* rights,
                        std::size_t count) {
  return serve([&] {
    require(rights != nullptr && count != 0);
    for (const CUmemAccessDesc& right : std::span{rights, count}) {
      const int device = device_at(right.location, CUDA_ERROR_INVALID_VALUE);
      require_reachable(address, size, device);
      address_space().set_access(address, size, device, access_from(right.flags));
    }
  });
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location,
                        CUdeviceptr address) {
  return serve([&] {
    require(location != nullptr);
    require(location->type != CU_MEM_LOCATION_TYPE_INVALID, CUDA_ERROR_INVALID_DEVICE);
    const int device = device_at(*location);
    // It knows of no access to memory that the driver has mapped.
    const auto* allocation = allocation_at(address);
    if (allocation != nullptr && allocation->second.is_live)
      return store(flags, CU_MEM_ACCESS_FLAGS_PROT_NONE);
    store(flags, flags_from(program_mapping_at(address).access_of(device)));
  });
}

/// It does not wait for queued work, which then faults.
CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return serve([&] {
    address_space().require_no_driver_range(address, size);
    require(address_space().reservation_at(address).size != 0);
    address_space().unmap(address, size);
  });
}

/// The descriptor is one of the file that holds the range's first byte.
CUresult cuMemGetHandleForAddressRange(void* descriptor, CUdeviceptr address, std::size_t size,
                                       CUmemRangeHandleType type, unsigned long long /*flags*/) {
  return serve([&] {
    const auto page_size = static_cast<std::size_t>(::getpagesize());
    require(descriptor != nullptr && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    require(size != 0 && address % page_size == 0 && size % page_size == 0);
    require(settings().supports_rdma, CUDA_ERROR_NOT_SUPPORTED);
    for (CUdeviceptr at = address; at - address < size;) {
      const auto* mapping = address_space().mapping_at(at);
      require(mapping != nullptr);
      require(mapping->second.handle != 0 || mapping->second.memory->properties().rdma);
      at = mapping->first + mapping->second.size;
    }
    const int file = address_space().mapping_at(address)->second.memory->pages().fd;
    *static_cast<int*>(descriptor) = detail::HostMemory::duplicate(file);
  });
}

CUresult cuda_stand_in_revoke_access(CUdeviceptr address, std::size_t size) {
  return serve([&] { address_space().set_access(address, size, current_device(), Access::none); });
}

int cuda_stand_in_is_rdma_capable(CUdeviceptr address) {
  int answer = -1;
  serve([&] {
    const auto* mapping = address_space().mapping_at(address);
    if (mapping != nullptr) answer = mapping->second.memory->properties().rdma ? 1 : 0;
  });
  return answer;
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
