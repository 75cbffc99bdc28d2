// The virtual memory management calls. Most need no context. All are legal during a capture.

#include <sys/stat.h>

#include <bit>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "cuda_stand_in/controls.hpp"
#include "cuda_stand_in/driver/address_space.hpp"
#include "cuda_stand_in/driver/devices.hpp"

namespace vmm::cuda_stand_in {
namespace {

struct Handles {
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<PhysicalMemory>> memory;
  CUmemGenericAllocationHandle last = 0;
};

CUmemGenericAllocationHandle add_handle(std::shared_ptr<PhysicalMemory> memory) {
  auto& handles = immortal<Handles>();
  handles.memory[++handles.last] = std::move(memory);
  return handles.last;
}

const std::shared_ptr<PhysicalMemory>& memory_of(CUmemGenericAllocationHandle handle) {
  require(immortal<Handles>().memory.contains(handle));
  return immortal<Handles>().memory.at(handle);
}

int device_at(CUmemLocation location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
  require_device(location.id);
  return location.id;
}

void require_descriptor_type(CUmemAllocationHandleType type) {
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return serve([&] {
    device_at(properties->location);
    *size = granularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return serve([&] {
    require_no_fault();
    const MemoryProperties wanted{
        .shareable = properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE,
        .rdma = properties->allocFlags.gpuDirectRDMACapable != 0};
    require(size != 0 && size % granularity == 0 && flags == 0);
    require(!wanted.rdma || settings().supports_rdma, CUDA_ERROR_INVALID_DEVICE);
    if (wanted.shareable) require_descriptor_type(properties->requestedHandleTypes);
    const int device = device_at(properties->location);
    *handle = add_handle(std::make_shared<PhysicalMemory>(device, size, wanted));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return serve([&] { require(immortal<Handles>().memory.erase(handle) == 1); });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  return serve([&] {
    const auto* mapping = address_space().mapping_at(detail::address_of(pointer));
    require(mapping != nullptr && mapping->second.origin == AddressSpace::Origin::map);
    *handle = add_handle(mapping->second.memory);
  });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type,
                                      unsigned long long /*flags*/) {
  return serve([&] {
    require_descriptor_type(type);
    const PhysicalMemory& memory = *memory_of(handle);
    require(memory.properties().shareable);
    *static_cast<int*>(descriptor) = detail::HostMemory::duplicate(memory.pages().fd);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return serve([&] {
    require_descriptor_type(type);
    const auto fd = static_cast<int>(detail::address_of(descriptor));
    struct stat status{};
    require(::fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0);
    detail::FileDescriptor file{detail::HostMemory::duplicate(fd), "import"};
    *handle = add_handle(
        std::make_shared<PhysicalMemory>(current_device(), std::move(file), 0, status.st_size));
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t alignment,
                             CUdeviceptr hint, unsigned long long flags) {
  return serve([&] {
    require(size != 0 && size % granularity == 0 && std::popcount(alignment) <= 1 && flags == 0);
    // A hint is refused, and not ignored, if the range would end beyond the last address.
    require(hint == 0 || hint + size <= 1ULL << 47U, CUDA_ERROR_OUT_OF_MEMORY);
    *address = address_space().reserve(size, alignment, hint);
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return serve([&] { address_space().unreserve(address, size); });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return serve([&] {
    require(offset == 0 && size == memory_of(handle)->size(), CUDA_ERROR_NOT_SUPPORTED);
    address_space().map(address, memory_of(handle), AddressSpace::Origin::map);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* rights,
                        std::size_t count) {
  return serve([&] {
    for (const CUmemAccessDesc& right : std::span{rights, count}) {
      const Access access = right.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? Access::read_write
                            : right.flags == CU_MEM_ACCESS_FLAGS_PROT_READ    ? Access::read
                                                                              : Access::none;
      address_space().set_access(address, size, device_at(right.location), access);
    }
  });
}

/// It does not wait for queued work, which then faults.
CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return serve([&] { address_space().unmap(address, size); });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  return serve([&] {
    current_device();  // It needs a context.
    const auto* mapping = address_space().mapping_at(address);
    require(mapping != nullptr);
    if (base != nullptr) *base = mapping->first;
    if (size != nullptr) *size = mapping->second.size;
  });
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
