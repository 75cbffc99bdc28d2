// The program's own calls of virtual memory management.

#include <algorithm>
#include <optional>
#include <span>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// Whether an arena's memory has all that is asked for.
bool is_ordinary(const Device& device, std::size_t size, const CUmemAllocationProp& properties) {
  const auto& flags = properties.allocFlags;
  const bool has_handle_types =
      properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE ||
      (properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
       device.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
  const bool has_rdma = flags.gpuDirectRDMACapable == 0 ||
                        device.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  return properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && has_handle_types && has_rdma &&
         properties.win32HandleMetaData == nullptr && flags.compressionType == 0 &&
         flags.usage == 0 && device.page_size() != 0 && size % device.page_size() == 0;
}

CUresult create_handle(Program& program, const DriverCall& call) {
  auto* const handle = call.get<Handle*>(0);
  const auto size = call.get<std::size_t>(1);
  const auto* properties = call.get<const CUmemAllocationProp*>(2);
  if (properties != nullptr && properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    call.pass_on();
    program.objects.note_host_memory();
    return CUDA_SUCCESS;
  }
  if (handle == nullptr || size == 0 || properties == nullptr || call.get<Word>(3) != 0 ||
      properties->location.id < 0 || properties->location.id >= program.objects.device_count()) {
    return call.forward();
  }
  Device& device = program.device(properties->location.id);
  const auto sleep =
      is_ordinary(device, size, *properties) ? Chunk::Sleep::goes : Chunk::Sleep::stays;
  *handle = program.objects.with_room(device, size, [&] {
    return program.objects.handles.create(device, size, *properties, sleep);
  });
  return CUDA_SUCCESS;
}

CUresult release_handle(Program& program, const DriverCall& call) {
  if (!program.objects.handles.has(call.get<Handle>(0))) return call.forward();
  program.objects.handles.release(call.get<Handle>(0));
  return CUDA_SUCCESS;
}

/// The addresses in the first two arguments, which the program must have reserved itself.
Range reserved_range(const Program& program, const DriverCall& call) {
  const Range range{call.get<CUdeviceptr>(0), call.get<std::size_t>(1)};
  if (program.objects.owns(range)) throw Failure{CUDA_ERROR_INVALID_VALUE, "it is an allocation"};
  return range;
}

CUresult map_handle(Program& program, const DriverCall& call) {
  const Range range = reserved_range(program, call);
  if (!program.objects.handles.has(call.get<Handle>(3))) return call.forward();
  if (call.get<Word>(4) != 0) return CUDA_ERROR_INVALID_VALUE;
  program.objects.handles.map(range, call.get<std::size_t>(2), call.get<Handle>(3));
  return CUDA_SUCCESS;
}

/// An array takes only tile pools, for which the program has the driver's own handles.
CUresult map_array(Program& /*program*/, const DriverCall& call) {
  const auto* list = call.get<const CUarrayMapInfo*>(0);
  const auto has_substitute = [](const CUarrayMapInfo& each) {
    return each.memOperationType == CU_MEM_OPERATION_TYPE_MAP &&
           Handles::is_substitute(each.memHandle.memHandle);
  };
  if (list != nullptr &&
      std::ranges::any_of(std::span{list, call.get<unsigned>(1)}, has_substitute))
    return CUDA_ERROR_INVALID_VALUE;
  return call.forward();
}

CUresult unmap_range(Program& program, const DriverCall& call) {
  program.objects.handles.unmap(reserved_range(program, call));
  return CUDA_SUCCESS;
}

/// In a sleep the driver does not know that the range is mapped.
CUresult free_addresses(Program& program, const DriverCall& call) {
  const bool is_mapped = program.objects.handles.has_mapping_in(reserved_range(program, call));
  return is_mapped ? CUDA_ERROR_INVALID_VALUE : call.forward();
}

CUresult set_range_access(Program& program, const DriverCall& call) {
  reserved_range(program, call);
  return call.forward();
}

CUresult get_handle_properties(Program& program, const DriverCall& call) {
  if (!Handles::is_substitute(call.get<Handle>(1))) return call.forward();
  call.result<CUmemAllocationProp>(0) = program.objects.handles.properties(call.get<Handle>(1));
  return CUDA_SUCCESS;
}

CUresult retain_handle(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(1);
  auto& handle = call.result<Handle>(0);
  // Libraries tell memory of `cuMemAlloc` by this refusal.
  if (program.objects.owns({address, 1})) return CUDA_ERROR_INVALID_VALUE;
  const std::optional<Handle> retained = program.objects.handles.retain(address);
  if (!retained) return call.forward();
  handle = *retained;
  return CUDA_SUCCESS;
}

}  // namespace

Handlers mapping_handlers() {
  return {{"cuMemCreate", create_handle},
          {"cuMemRelease", release_handle},
          {"cuMemMap", map_handle},
          {"cuMemMapArrayAsync", map_array},
          {"cuMemUnmap", unmap_range},
          {"cuMemAddressFree", free_addresses},
          {"cuMemSetAccess", set_range_access},
          {"cuMemGetAllocationPropertiesFromHandle", get_handle_properties},
          {"cuMemRetainAllocationHandle", retain_handle}};
}

}  // namespace vmm::run
