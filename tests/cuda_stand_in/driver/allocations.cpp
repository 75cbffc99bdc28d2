// The memory behind cudaMalloc, and its IPC handles.

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "cuda_stand_in/driver/address_space.hpp"
#include "cuda_stand_in/driver/captures.hpp"
#include "cuda_stand_in/driver/devices.hpp"
#include "cuda_stand_in/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

using Origin = AddressSpace::Origin;

struct IpcMemory {
  pid_t process;
  detail::HostMemory::Handle pages;
};

static_assert(sizeof(IpcMemory) <= sizeof(CUipcMemHandle));

CUdeviceptr map_anywhere(const std::shared_ptr<PhysicalMemory>& memory, Origin origin) {
  const CUdeviceptr address = address_space().reserve(memory->size(), 0, 0);
  address_space().map(address, memory, origin);
  address_space().set_access(address, memory->size(), memory->device(), Access::read_write);
  return address;
}

void wait_and_unmap(CUdeviceptr address, Origin origin, DriverLock& lock) {
  require_capture_mode_allows();
  wait_for_device(current_device(), lock);
  const auto* mapping = address_space().mapping_at(address);
  require(mapping != nullptr && mapping->first == address && mapping->second.origin == origin);
  const std::size_t size = mapping->second.size;
  address_space().unmap(address, size);
  address_space().unreserve(address, size);
}

}  // namespace

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return serve([&] {
    require_no_fault();
    require_capture_mode_allows();
    require(size != 0);
    require(size <= settings().capacity, CUDA_ERROR_OUT_OF_MEMORY);
    const std::size_t rounded = (size + granularity - 1) / granularity * granularity;
    const MemoryProperties properties{.rdma = settings().supports_rdma};
    *address = map_anywhere(std::make_shared<PhysicalMemory>(current_device(), rounded, properties),
                            Origin::allocation);
  });
}

/// Like the real one, it takes memory that the program never sees.
CUresult cuCtxSetLimit(CUlimit limit, std::size_t size) {
  CUdeviceptr heap = 0;
  return limit == CU_LIMIT_MALLOC_HEAP_SIZE ? cuMemAlloc(&heap, size) : CUDA_ERROR_NOT_SUPPORTED;
}

/// It does not move between the host and the device.
CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned /*flags*/) {
  return cuMemAlloc(address, size);
}

CUresult cuMemFree(CUdeviceptr address) {
  return serve([&](DriverLock& lock) { wait_and_unmap(address, Origin::allocation, lock); });
}

CUresult cuMemAllocPitch(CUdeviceptr* address, std::size_t* pitch, std::size_t width,
                         std::size_t height, unsigned /*element_size*/) {
  *pitch = (width + 511) / 512 * 512;
  return cuMemAlloc(address, *pitch * height);
}

// These two keep the stream's order by waiting for the device, so they cannot be captured.
CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t size, CUstream /*stream*/) {
  return cuMemAlloc(address, size);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream /*stream*/) { return cuMemFree(address); }

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return serve([&] {
    const auto* mapping = address_space().mapping_at(address);
    require(mapping != nullptr && mapping->second.origin == Origin::allocation);
    const IpcMemory shared{::getpid(), mapping->second.memory->pages()};
    *handle = {};
    std::memcpy(handle, &shared, sizeof shared);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  return serve([&] {
    IpcMemory shared{};
    std::memcpy(static_cast<void*>(&shared), &handle, sizeof shared);
    require(shared.process != ::getpid(), CUDA_ERROR_INVALID_CONTEXT);
    const std::string path =
        "/proc/" + std::to_string(shared.process) + "/fd/" + std::to_string(shared.pages.fd);
    const int fd = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(fd >= 0, CUDA_ERROR_INVALID_HANDLE);
    detail::FileDescriptor file{fd, "open"};
    *address =
        map_anywhere(std::make_shared<PhysicalMemory>(current_device(), std::move(file),
                                                      shared.pages.offset, shared.pages.size),
                     Origin::ipc);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return serve([&](DriverLock& lock) { wait_and_unmap(address, Origin::ipc, lock); });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
