#include "stand_ins/cuda/driver/address_space.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace vmm::cuda_stand_in {

bool AddressSpace::is_free(CUdeviceptr address, std::size_t size) const {
  return contains(address) && size <= begin_ + extent - address &&
         !overlaps(reservations_, address, size);
}

bool AddressSpace::is_taken(CUdeviceptr address, std::size_t size) const {
  if (contains(address)) return !is_free(address, size);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* const trial = ::mmap(pointer_to(address), size, PROT_NONE, flags, -1, 0);
  if (trial != MAP_FAILED) ::munmap(trial, size);
  return trial != pointer_to(address);
}

CUdeviceptr AddressSpace::first_free(CUdeviceptr from, std::size_t size,
                                     std::size_t alignment) const {
  for (auto next = reservations_.lower_bound(from);; ++next) {
    const CUdeviceptr candidate = (from + alignment - 1) / alignment * alignment;
    if (is_free(candidate, size)) return candidate;
    if (next == reservations_.end()) return 0;
    from = next->first + next->second.size;
  }
}

CUdeviceptr AddressSpace::reserve(std::size_t size, std::size_t alignment, CUdeviceptr hint,
                                  Owner owner) {
  alignment = std::max(alignment, granularity);
  CUdeviceptr address = hint % alignment == 0 && is_free(hint, size) ? hint : 0;
  // Fresh addresses come first, so that a use after free faults.
  if (address == 0 && !settings().reuses_addresses) address = first_free(next_, size, alignment);
  if (address == 0) address = first_free(begin_, size, alignment);
  require(address != 0, CUDA_ERROR_OUT_OF_MEMORY);
  reservations_[address] = {size, owner};
  if (address != hint) next_ = address + size;
  return address;
}

void AddressSpace::unreserve(CUdeviceptr address, std::size_t size) {
  const auto found = reservations_.find(address);
  require(found != reservations_.end() && found->second.size == size);
  require(!overlaps(mappings_, address, size));
  reservations_.erase(found);
}

void AddressSpace::map(CUdeviceptr address, std::shared_ptr<PhysicalMemory> memory,
                       CUmemGenericAllocationHandle handle) {
  const std::size_t size = memory->size();
  const auto reservation = find_containing(reservations_, address);
  require(address % granularity == 0 && reservation != reservations_.end());
  require(address + size <= reservation->first + reservation->second.size);
  require(!overlaps(mappings_, address, size));
  pages_.map(pointer_to(address), size, memory->pages());
  mappings_[address] = {size, std::move(memory), handle};
}

void AddressSpace::map_for_driver(CUdeviceptr address,
                                  const std::shared_ptr<PhysicalMemory>& memory) {
  map(address, memory, 0);
  set_access(address, memory->size(), memory->device(), Access::read_write);
}

void AddressSpace::require_no_partial_mapping(CUdeviceptr address, std::size_t size) const {
  require(size != 0 && contains(address));
  for (const CUdeviceptr border : {address, address + size}) {
    const auto* mapping = mapping_at(border);
    require(mapping == nullptr || mapping->first == border);
  }
}

void AddressSpace::set_access(CUdeviceptr address, std::size_t size, int device, Access access) {
  require_no_partial_mapping(address, size);
  require(mappings_.contains(address) && mapping_at(address + size - 1) != nullptr);
  const std::lock_guard lock{in_use_};
  for (auto next = mappings_.find(address); next != mappings_.lower_bound(address + size); ++next) {
    auto& [at, mapping] = *next;
    mapping.access.at(index_of(device)) = access;
    pages_.set_access(pointer_to(at), mapping.size, std::ranges::max(mapping.access));
  }
}

void AddressSpace::unmap(CUdeviceptr address, std::size_t size) {
  require_no_partial_mapping(address, size);
  const std::lock_guard lock{in_use_};
  auto mapping = mappings_.lower_bound(address);
  while (mapping != mappings_.end() && mapping->first < address + size) {
    pages_.unmap(pointer_to(mapping->first), mapping->second.size);
    mapping = mappings_.erase(mapping);
  }
}

const AddressSpace::Mappings::value_type* AddressSpace::mapping_at(CUdeviceptr address) const {
  const auto found = find_containing(mappings_, address);
  return found != mappings_.end() ? &*found : nullptr;
}

const PhysicalMemory* AddressSpace::memory_mapped_with(CUmemGenericAllocationHandle handle) const {
  for (const auto& [address, mapping] : mappings_) {
    if (handle != 0 && mapping.handle == handle) return mapping.memory.get();
  }
  return nullptr;
}

AddressRange AddressSpace::reservation_at(CUdeviceptr address) const {
  const auto found = find_containing(reservations_, address);
  return found != reservations_.end() ? AddressRange{found->first, found->second.size}
                                      : AddressRange{};
}

void AddressSpace::require_no_driver_range(CUdeviceptr address, std::size_t size) const {
  auto next = find_containing(reservations_, address);
  if (next == reservations_.end()) next = reservations_.lower_bound(address);
  for (; next != reservations_.end() && next->first < address + size; ++next) {
    require(next->second.owner == Owner::program);
  }
}

void AddressSpace::access(std::initializer_list<Use> uses,
                          const std::function<void()>& work) const {
  const std::shared_lock lock{in_use_};
  for (const Use& use : uses) {
    if (use.size != 0) pages_.check_access(pointer_to(use.address), use.size, use.access);
  }
  work();
}

}  // namespace vmm::cuda_stand_in
