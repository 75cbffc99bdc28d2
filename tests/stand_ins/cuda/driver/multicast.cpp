// Multicast objects of one process. One is mapped like memory, and has pages of its own, from which
// what is written there is copied to the memory that is bound to it.

#include "stand_ins/cuda/driver/multicast.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/free_ranges.hpp"
#include "stand_ins/cuda/driver/virtual_memory.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// As NVSwitch systems recommend.
constexpr std::size_t recommended_multicast_granularity = 512_MiB;

struct Multicast : PhysicalMemory {
  struct Binding {
    std::size_t size = 0;
    std::shared_ptr<PhysicalMemory> memory;
    std::size_t memory_offset = 0;
  };

  explicit Multicast(const CUmulticastObjectProp& properties)
      : PhysicalMemory(0, set_pages_aside(properties.size), Cost::nothing),
        team_size(properties.numDevices),
        needs_shareable_memory(properties.handleTypes != 0) {}

  std::size_t team_size;
  bool needs_shareable_memory;
  std::map<int, std::map<CUdeviceptr, Binding>> bindings;  ///< By device, and then by offset.
};

std::shared_ptr<Multicast> multicast_of(CUmemGenericAllocationHandle handle) {
  auto multicast = std::dynamic_pointer_cast<Multicast>(memory_of(handle));
  require(multicast != nullptr);
  return multicast;
}

void require_multicast_properties(const CUmulticastObjectProp* properties) {
  require(supports_multicast(), CUDA_ERROR_NOT_SUPPORTED);
  require(properties != nullptr && properties->numDevices != 0 && properties->flags == 0);
}

void bind_to_multicast(CUmemGenericAllocationHandle handle, std::size_t offset,
                       Multicast::Binding binding, DriverLock& lock) {
  const std::shared_ptr<Multicast> multicast = multicast_of(handle);
  const PhysicalMemory& memory = *binding.memory;
  const std::size_t size = binding.size;
  require(size != 0 && (size | offset | binding.memory_offset) % granularity == 0);
  require(size <= multicast->size() && offset <= multicast->size() - size);
  require(size <= memory.size() && binding.memory_offset <= memory.size() - size);
  require(dynamic_cast<const Multicast*>(&memory) == nullptr);
  require(memory.properties().shareable || !multicast->needs_shareable_memory);
  wait_for_multicast_team(*multicast, lock);
  require(multicast->bindings.contains(memory.device()));
  auto& bindings = multicast->bindings.at(memory.device());
  require(!overlaps(bindings, offset, size));
  bindings[offset] = std::move(binding);
}

}  // namespace

void wait_for_multicast_team(const PhysicalMemory& memory, DriverLock& lock) {
  const auto* multicast = dynamic_cast<const Multicast*>(&memory);
  if (multicast == nullptr) return;
  immortal<std::condition_variable>().wait(
      lock, [&] { return multicast->bindings.size() == multicast->team_size; });
}

Work with_multicast_writes(AddressRange written, Work write) {
  const auto* mapping = address_space().mapping_at(written.start);
  const auto* multicast =
      mapping != nullptr ? dynamic_cast<const Multicast*>(mapping->second.memory.get()) : nullptr;
  if (multicast == nullptr) return write;

  std::vector<std::pair<CUdeviceptr, detail::HostMemory::Handle>> copies;
  for (const auto& [device, bindings] : multicast->bindings) {
    for (const auto& [offset, binding] : bindings) {
      const CUdeviceptr bound = mapping->first + offset;
      const CUdeviceptr start = std::max(bound, written.start);
      const CUdeviceptr end = std::min(bound + binding.size, written.start + written.size);
      if (start >= end) continue;
      detail::HostMemory::Handle pages = binding.memory->pages();
      pages.offset += static_cast<off_t>(binding.memory_offset + start - bound);
      pages.size = static_cast<off_t>(end - start);
      copies.emplace_back(start, pages);
    }
  }
  return [write = std::move(write), copies = std::move(copies)] {
    write();
    for (const auto& [from, to] : copies) {
      if (::pwrite(to.fd, pointer_to(from), static_cast<std::size_t>(to.size), to.offset) < 0) {
        throw std::runtime_error("a write to a multicast object did not reach its memory");
      }
    }
  };
}

extern "C" {

CUresult cuMulticastGetGranularity(std::size_t* size, const CUmulticastObjectProp* properties,
                                   CUmulticastGranularity_flags option) {
  return serve([&] {
    require_multicast_properties(properties);
    require(option <= CU_MULTICAST_GRANULARITY_RECOMMENDED);
    store(size, option == CU_MULTICAST_GRANULARITY_MINIMUM ? granularity
                                                           : recommended_multicast_granularity);
  });
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle,
                           const CUmulticastObjectProp* properties) {
  return serve([&] {
    require_multicast_properties(properties);
    require(handle != nullptr && properties->size != 0 && properties->size % granularity == 0);
    require(properties->size <= round_up(settings().capacity, recommended_multicast_granularity),
            CUDA_ERROR_OUT_OF_MEMORY);
    *handle = add_handle(std::make_shared<Multicast>(*properties));
  });
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
  return serve([&] {
    const std::shared_ptr<Multicast> multicast = multicast_of(handle);
    require_device(device);
    require(multicast->bindings.size() < multicast->team_size);
    require(multicast->bindings.try_emplace(device).second);
    immortal<std::condition_variable>().notify_all();
  });
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle handle, std::size_t offset,
                            CUmemGenericAllocationHandle memory, std::size_t memory_offset,
                            std::size_t size, unsigned long long flags) {
  return serve([&](DriverLock& lock) {
    require(flags == 0);
    bind_to_multicast(handle, offset, {size, memory_of(memory), memory_offset}, lock);
  });
}

/// The range must lie in one mapping, of a handle or of a pool.
CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle handle, std::size_t offset,
                             CUdeviceptr address, std::size_t size, unsigned long long flags) {
  return serve([&](DriverLock& lock) {
    const auto* mapping = address_space().mapping_at(address);
    const auto* allocation = allocation_at(address);
    require(mapping != nullptr && flags == 0);
    require(mapping->second.handle != 0 || (allocation != nullptr && allocation->second.pool));
    bind_to_multicast(handle, offset, {size, mapping->second.memory, address - mapping->first},
                      lock);
  });
}

// NOLINTBEGIN(readability-identifier-naming): CUDA 13.1 adds these, which also name the device.

CUresult cuMulticastBindMem_v2(CUmemGenericAllocationHandle handle, CUdevice device,
                               std::size_t offset, CUmemGenericAllocationHandle memory,
                               std::size_t memory_offset, std::size_t size,
                               unsigned long long flags) {
  const CUresult result = serve([&] { require(memory_of(memory)->device() == device); });
  if (result != CUDA_SUCCESS) return result;
  return cuMulticastBindMem(handle, offset, memory, memory_offset, size, flags);
}

CUresult cuMulticastBindAddr_v2(CUmemGenericAllocationHandle handle, CUdevice device,
                                std::size_t offset, CUdeviceptr address, std::size_t size,
                                unsigned long long flags) {
  const CUresult result = serve([&] {
    const auto* mapping = address_space().mapping_at(address);
    require(mapping != nullptr && mapping->second.memory->device() == device);
  });
  if (result != CUDA_SUCCESS) return result;
  return cuMulticastBindAddr(handle, offset, address, size, flags);
}

// NOLINTEND(readability-identifier-naming)

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device, std::size_t offset,
                           std::size_t size) {
  return serve([&] {
    const std::shared_ptr<Multicast> multicast = multicast_of(handle);
    require(multicast->bindings.contains(device), CUDA_ERROR_INVALID_DEVICE);
    auto& bindings = multicast->bindings.at(device);
    require(bindings.contains(offset) && bindings.at(offset).size == size);
    bindings.erase(offset);
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
