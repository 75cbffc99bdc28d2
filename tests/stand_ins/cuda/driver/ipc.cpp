// Allocations that another process maps, through the owner's descriptor in /proc.

#include "stand_ins/cuda/driver/ipc.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <string>

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/devices.hpp"

namespace vmm::cuda_stand_in {
namespace {

static_assert(sizeof(SharedAllocation) <= sizeof(CUipcMemHandle));

struct Opened {
  pid_t process = 0;
  unsigned long long buffer_id = 0;
  unsigned references = 0;
};

auto& opened_allocations() { return immortal<std::map<CUdeviceptr, Opened>>(); }

/// The file of each allocation that has a handle. Its owner locks the byte at the allocation's id,
/// so that other processes can tell that it has not been freed.
auto& files_of_shared_allocations() { return immortal<std::map<unsigned long long, int>>(); }

struct flock lock_on_id(unsigned long long buffer_id, short type) {
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(buffer_id),
          .l_len = 1,
          .l_pid = 0};
}

detail::FileDescriptor open_file_of(const SharedAllocation& shared) {
  const std::string path =
      "/proc/" + std::to_string(shared.process) + "/fd/" + std::to_string(shared.pages.fd);
  const int fd = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(fd >= 0, CUDA_ERROR_INVALID_HANDLE);
  return {fd, "open"};
}

void require_not_freed(const SharedAllocation& shared) {
  struct flock lock = lock_on_id(shared.buffer_id, F_WRLCK);
  ::fcntl(open_file_of(shared).get(), F_OFD_GETLK, &lock);
  require(lock.l_type != F_UNLCK, CUDA_ERROR_NOT_PERMITTED);
}

CUdeviceptr open_allocation(const SharedAllocation& shared) {
  CUctx_st& context = current_context();
  for (auto& [address, opened] : opened_allocations()) {
    if (opened.process != shared.process || opened.buffer_id != shared.buffer_id) continue;
    if (allocation_from(address).context != &context) continue;
    ++opened.references;
    return address;
  }
  const int device = ordinal_of_board(shared.board);
  require(device == context.device || are_peers(device, context.device),
          CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  require_not_freed(shared);
  const CUdeviceptr address = map_shared_allocation(shared);
  allocations()[address] = {Allocation::Kind::opened, shared.size, device, &context};
  opened_allocations()[address] = {shared.process, shared.buffer_id, 1};
  return address;
}

}  // namespace

SharedAllocation share_allocation(CUdeviceptr address) {
  const auto& [start, allocation] = *allocation_at(address);
  const auto* first = address_space().mapping_at(start);
  const auto* last = address_space().mapping_at(start + allocation.size - 1);
  const detail::HostMemory::Handle file = first->second.memory->pages();
  const SharedAllocation::FilePages pages{
      file.fd, file.offset, static_cast<off_t>(last->first + last->second.size - first->first)};
  return {::getpid(),      board_of(allocation.device), pages, start - first->first,
          allocation.size, allocation.buffer_id};
}

CUdeviceptr map_shared_allocation(const SharedAllocation& shared) {
  return shared.offset + map_anywhere(std::make_shared<PhysicalMemory>(
                             ordinal_of_board(shared.board), open_file_of(shared),
                             shared.pages.offset, shared.pages.size));
}

void withdraw_ipc_handle(unsigned long long buffer_id) {
  if (const auto entry = files_of_shared_allocations().extract(buffer_id)) {
    struct flock lock = lock_on_id(buffer_id, F_UNLCK);
    ::fcntl(entry.mapped(), F_OFD_SETLK, &lock);
  }
}

void close_opened_memory(CUdeviceptr address) {
  opened_allocations().erase(address);
  unmap_around(address);
}

extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return serve([&] {
    current_context();
    const auto* found = allocation_at(address);
    require(handle != nullptr && found != nullptr && found->second.kind == Allocation::Kind::plain);
    const SharedAllocation shared = share_allocation(address);
    struct flock lock = lock_on_id(shared.buffer_id, F_RDLCK);
    require(::fcntl(shared.pages.fd, F_OFD_SETLK, &lock) == 0, CUDA_ERROR_OPERATING_SYSTEM);
    files_of_shared_allocations()[shared.buffer_id] = shared.pages.fd;
    *handle = {};
    std::memcpy(handle, &shared, sizeof shared);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  return serve([&] {
    current_context();
    SharedAllocation shared;
    std::memcpy(static_cast<void*>(&shared), &handle, sizeof shared);
    require(address != nullptr && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && shared.size != 0);
    require(shared.process != ::getpid(), CUDA_ERROR_INVALID_CONTEXT);
    *address = open_allocation(shared);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return serve([&](DriverLock& lock) {
    current_context();
    require_capture_mode_allows();
    const auto found = opened_allocations().find(address);
    require(found != opened_allocations().end());
    if (found->second.references == 1) return wait_and_free(address, lock);
    --found->second.references;
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
