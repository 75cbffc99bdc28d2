// What the driver says about an address.

#include <algorithm>
#include <optional>

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/pool.hpp"

namespace vmm::cuda_stand_in {
namespace {

struct Pointer {
  CUdeviceptr address = 0;
  CUcontext context = nullptr;
  int device = 0;
  bool is_on_host = false;
  bool has_host_pointer = false;
  bool is_managed = false;
  bool is_legacy_ipc_capable = false;
  bool is_rdma_capable = false;
  Access access = Access::none;  ///< From the current context.
  unsigned long long handle_types = 0;
  CUmemoryPool pool = nullptr;
  unsigned long long buffer_id = 0;
  unsigned long long block_id = 0;
  AddressRange range = {};
  AddressRange mapping = {};
  bool* syncs_memops = nullptr;
};

CUcontext context_if_any() {
  const auto& stack = this_thread().contexts;
  return !stack.empty() && stack.back()->active ? stack.back() : nullptr;
}

void describe_mapping(Pointer& pointer, const AddressSpace::Mappings::value_type& entry) {
  const auto& [start, mapping] = entry;
  CUcontext current = context_if_any();
  pointer.is_on_host = mapping.memory->device() == on_host;
  pointer.device = std::max(mapping.memory->device(), 0);
  pointer.is_rdma_capable = mapping.memory->properties().rdma;
  pointer.has_host_pointer = mapping.access_of(on_host) != Access::none;
  if (current != nullptr || mapping.handle == 0) {
    pointer.access = mapping.access_of(current != nullptr ? current->device : pointer.device);
  }
  if (mapping.memory->properties().shareable) {
    pointer.handle_types = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  pointer.buffer_id = mapping.id;
  pointer.block_id = mapping.memory->id();
  pointer.range = address_space().reservation_at(start);
  pointer.mapping = {start, mapping.size};
}

void describe_allocation(Pointer& pointer, Allocations::value_type& entry) {
  auto& [start, allocation] = entry;
  pointer.context = allocation.context;
  pointer.device = std::max(allocation.device, 0);
  pointer.is_managed = allocation.kind == Allocation::Kind::managed;
  pointer.is_legacy_ipc_capable = allocation.kind == Allocation::Kind::plain;
  pointer.buffer_id = allocation.buffer_id;
  pointer.range = {start, allocation.size};
  pointer.syncs_memops = &allocation.syncs_memops;
  if (allocation.pool) {
    pointer.pool = allocation.pool->handle();
    pointer.handle_types = allocation.pool->properties().handleTypes;
    pointer.is_managed = allocation.pool->properties().allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
    if (pointer.is_on_host) pointer.range.start = 0;  // As driver 580 has it.
  }
  if (allocation.is_host_memory()) {
    pointer.is_on_host = true;
    pointer.block_id = allocation.buffer_id;
    const bool is_registered = allocation.kind == Allocation::Kind::registered;
    pointer.mapping = {start,
                       is_registered ? allocation.size : round_up(allocation.size, granularity)};
  }
  CUcontext current = context_if_any();
  const bool is_peer = current != nullptr && current->peers.contains(allocation.context);
  pointer.has_host_pointer = pointer.is_on_host || pointer.is_managed;
  pointer.is_rdma_capable = pointer.is_rdma_capable && !pointer.is_managed;
  if (allocation.is_host_memory() || pointer.is_managed || is_peer)
    pointer.access = Access::read_write;
}

std::optional<Pointer> describe_pointer(CUdeviceptr address) {
  const auto* mapping = address_space().mapping_at(address);
  auto* allocation = allocation_at(address);
  if (allocation == nullptr && (mapping == nullptr || mapping->second.handle == 0)) return {};
  if (allocation != nullptr && !allocation->second.is_live) return {};
  Pointer pointer{.address = address};
  if (mapping != nullptr) describe_mapping(pointer, *mapping);
  if (allocation != nullptr) describe_allocation(pointer, *allocation);
  return pointer;
}

/// Writes as many bytes as the attribute's type has.
void write_attribute(const Pointer& pointer, CUpointer_attribute attribute, void* value) {
  const auto give = [&]<class T>(T answer) { store(static_cast<T*>(value), answer); };
  const auto give_flag = [&](bool answer) { give(answer ? 1U : 0U); };
  const bool is_known = pointer.buffer_id != 0;
  const auto type = pointer.is_on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return give(pointer.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return give(is_known ? unsigned{type} : 0U);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return give(pointer.access != Access::none ? pointer.address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return give(pointer.has_host_pointer ? pointer.address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return give_flag(pointer.syncs_memops != nullptr && *pointer.syncs_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return give(pointer.buffer_id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give_flag(pointer.is_managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(is_known ? pointer.device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return give_flag(pointer.is_legacy_ipc_capable);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return pointer.range.size != 0 ? give(pointer.range.start) : void();
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return pointer.range.size != 0 ? give(pointer.range.size) : void();
    case CU_POINTER_ATTRIBUTE_MAPPED: return give_flag(is_known);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: return give(pointer.handle_types);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: return give_flag(pointer.is_rdma_capable);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS: return give(flags_from(pointer.access));
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return give(pointer.pool);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: return give(pointer.mapping.size);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return give(pointer.mapping.start);
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: return give(pointer.block_id);
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
      return give_flag(pointer.is_legacy_ipc_capable);
    default: refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

}  // namespace

extern "C" {

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return serve([&] {
    const std::optional<Pointer> pointer = describe_pointer(address);
    require(pointer.has_value());
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
      require(context_if_any() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
      require(pointer->access != Access::none);
    }
    if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER) {
      require(pointer->has_host_pointer);
    }
    if (attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS) {
      require(pointer->is_legacy_ipc_capable);
      store(static_cast<CUDA_POINTER_ATTRIBUTE_P2P_TOKENS*>(value), {});
      *pointer->syncs_memops = true;
      return;
    }
    write_attribute(*pointer, attribute, value);
  });
}

/// An address that the driver does not know counts as the host's. Its range is left unwritten,
/// unless it is reserved.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  return serve([&] {
    require(count != 0 && attributes != nullptr && values != nullptr);
    const Pointer pointer = describe_pointer(address).value_or(
        Pointer{.address = address,
                .has_host_pointer = true,
                .range = address_space().reservation_at(address)});
    for (unsigned i = 0; i < count; ++i) write_attribute(pointer, attributes[i], values[i]);
  });
}

CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
  return serve([&] {
    require_capture_mode_allows();
    const std::optional<Pointer> pointer = describe_pointer(address);
    require(value != nullptr && pointer);
    require(pointer->syncs_memops != nullptr, CUDA_ERROR_NOT_SUPPORTED);
    require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    *pointer->syncs_memops = *static_cast<const unsigned*>(value) != 0;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, std::size_t* size, CUdeviceptr address) {
  return serve([&] {
    current_context();
    const std::optional<Pointer> pointer = describe_pointer(address);
    require(pointer && pointer->range.start != 0, CUDA_ERROR_NOT_FOUND);
    const auto* mapping = address_space().mapping_at(address);
    require(mapping == nullptr || std::ranges::max(mapping->second.access) != Access::none,
            CUDA_ERROR_NOT_FOUND);
    const AddressRange range =
        allocation_at(address) != nullptr ? pointer->range : pointer->mapping;
    if (start != nullptr) *start = range.start;
    if (size != nullptr) *size = range.size;
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
