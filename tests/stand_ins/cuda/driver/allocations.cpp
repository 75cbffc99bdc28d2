// The table of allocations, and the memory behind cudaMalloc.

#include "stand_ins/cuda/driver/allocations.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/free_ranges.hpp"
#include "stand_ins/cuda/driver/ipc.hpp"
#include "stand_ins/cuda/driver/pool.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// Allocations up to this size share blocks of 2 MiB.
constexpr std::size_t largest_shared_allocation = 1_MiB;

struct SharedBlock {
  std::size_t size = granularity;
  CUcontext context = nullptr;
  Allocation::Kind kind = Allocation::Kind::plain;
  FreeRanges free = {};
};

auto& shared_blocks() { return immortal<std::map<CUdeviceptr, SharedBlock>>(); }

struct QueuedFree {
  CUdeviceptr address = 0;
  std::size_t size = 0;
  Point done;
};

auto& queued_frees() { return immortal<std::vector<QueuedFree>>(); }

CUdeviceptr map_new_memory(int device, std::size_t size) {
  if (size > capacity().free_bytes(device)) release_unused_memory();
  require(size <= settings().capacity, CUDA_ERROR_OUT_OF_MEMORY);
  const MemoryProperties properties{.rdma = settings().supports_rdma};
  return map_anywhere(
      std::make_shared<PhysicalMemory>(device, round_up(size, granularity), properties));
}

CUdeviceptr place_in_shared_block(CUctx_st& context, Allocation::Kind kind, std::size_t size) {
  for (auto& [start, block] : shared_blocks()) {
    if (block.context != &context || block.kind != kind) continue;
    if (const CUdeviceptr address = block.free.first_fit(size)) {
      block.free.remove(address, size);
      return address;
    }
  }
  const CUdeviceptr address = map_new_memory(context.device, granularity);
  SharedBlock& block = shared_blocks()[address] = {.context = &context, .kind = kind};
  block.free.add(address + size, granularity - size);
  return address;
}

CUdeviceptr allocate(Allocation::Kind kind, std::size_t size) {
  CUctx_st& context = current_context();
  require_no_fault();
  require_capture_mode_allows();
  require(size != 0);
  const CUdeviceptr address =
      size <= largest_shared_allocation
          ? place_in_shared_block(context, kind, round_up(size, allocation_alignment))
          : map_new_memory(context.device, size);
  allocations()[address] = {kind, size, context.device, &context};
  return address;
}

void free_device_memory(CUdeviceptr address, std::size_t size) {
  if (const auto block = find_containing(shared_blocks(), address);
      block != shared_blocks().end()) {
    block->second.free.add(address, round_up(size, allocation_alignment));
    if (!block->second.free.contains(block->first, granularity)) return;
    shared_blocks().erase(block);
  }
  unmap_around(address);
}

void free_now(CUdeviceptr address) {
  const Allocation freed = std::move(allocations().extract(address).mapped());
  switch (freed.kind) {
    case Allocation::Kind::registered: break;
    case Allocation::Kind::pinned: ::munmap(pointer_to(address), freed.size); break;
    case Allocation::Kind::opened: close_opened_memory(address); break;
    default: withdraw_ipc_handle(freed.buffer_id); free_device_memory(address, freed.size);
  }
}

}  // namespace

Allocations::value_type* allocation_at(CUdeviceptr address) {
  const auto found = find_containing(allocations(), address);
  return found != allocations().end() ? &*found : nullptr;
}

Allocation& allocation_from(CUdeviceptr address, CUresult otherwise) {
  const auto found = allocations().find(address);
  require(found != allocations().end(), otherwise);
  return found->second;
}

CUdeviceptr map_anywhere(const std::shared_ptr<PhysicalMemory>& memory) {
  const CUdeviceptr address = address_space().reserve(memory->size(), 0, 0, Owner::driver);
  address_space().map_for_driver(address, memory);
  return address;
}

void unmap_around(CUdeviceptr address) {
  const CUdeviceptr start = address_space().mapping_at(address)->first;
  const std::size_t size = address_space().mapping_at(address)->second.size;
  address_space().unmap(start, size);
  address_space().unreserve(start, size);
}

void wait_and_free(CUdeviceptr address, DriverLock& lock) {
  const Allocation& allocation = allocation_from(address);
  const unsigned long long id = allocation.buffer_id;
  wait_for(ends_of(*allocation.context), lock);
  require(allocation_from(address).buffer_id == id);  // Another thread may have freed it.
  free_now(address);
}

void free_after(CUdeviceptr address, const Point& done) {
  const Allocation freed = std::move(allocations().extract(address).mapped());
  withdraw_ipc_handle(freed.buffer_id);
  queued_frees().push_back({address, freed.size, done});
}

void finish_frees() {
  std::erase_if(queued_frees(), [](const QueuedFree& queued) {
    const bool is_done = queued.done.is_reached();
    if (is_done) free_device_memory(queued.address, queued.size);
    return is_done;
  });
}

void free_allocations_of(const CUctx_st& context) {
  finish_frees();
  std::vector<CUdeviceptr> owned;
  for (const auto& [address, allocation] : allocations()) {
    if (allocation.context == &context) owned.push_back(address);
  }
  std::ranges::for_each(owned, free_now);
}

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return serve([&] {
    store(address, 0);
    *address = allocate(Allocation::Kind::plain, size);
  });
}

CUresult cuMemAllocPitch(CUdeviceptr* address, std::size_t* pitch, std::size_t width,
                         std::size_t height, unsigned element_size) {
  return serve([&] {
    require(address != nullptr && pitch != nullptr && width != 0 && height != 0);
    require(element_size == 4 || element_size == 8 || element_size == 16);
    require(width <= SIZE_MAX / 2 / height);
    const std::size_t row = round_up(width, allocation_alignment);
    *address = allocate(Allocation::Kind::plain, row * height);
    *pitch = row;
  });
}

/// It does not move between the host and the device.
CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned flags) {
  return serve([&] {
    require(address != nullptr && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
    *address = allocate(Allocation::Kind::managed, size);
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
