// The program's own calls of virtual memory management.

#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// The handles of device memory that only the driver can make. They count until they are released.
class DriverHandles {
 public:
  static DriverHandles& all() {
    static auto* const handles = new DriverHandles;
    return *handles;
  }

  void create(Device& device, std::size_t size, const DriverCall& call) {
    device.limit().charge(size);
    if (const CUresult result = call.forward(); result != CUDA_SUCCESS) {
      device.limit().uncharge(size);
      if (result == CUDA_ERROR_OUT_OF_MEMORY) throw Shortage{device.ordinal(), size};
      check(result, "cuMemCreate");
    }
    device.status().unpausable += size;
    const std::lock_guard lock{mutex_};
    sizes_[call.result<Handle>(0)] = {&device, size};
  }

  void forget(Handle handle) {
    const std::lock_guard lock{mutex_};
    if (const auto node = sizes_.extract(handle)) {
      const auto [device, size] = node.mapped();
      device->limit().uncharge(size);
      device->status().unpausable -= size;
    }
  }

 private:
  std::mutex mutex_;
  std::map<Handle, std::pair<Device*, std::size_t>> sizes_;
};

CUresult create_handle(Program& program, const DriverCall& call) {
  auto& handle = call.result<Handle>(0);
  const auto size = call.get<std::size_t>(1);
  const auto* properties = call.get<const CUmemAllocationProp*>(2);
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    return call.forward();
  Device& device = program.device(properties->location.id);
  const bool is_ordinary =
      properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
      properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
      properties->allocFlags.compressionType == 0 && properties->allocFlags.usage == 0 &&
      call.get<Word>(3) == 0;
  if (is_ordinary && size != 0 && device.open_arena() != nullptr &&
      size % device.page_size() == 0) {
    handle = program.objects.handles.create(device, size, *properties);
  } else {
    DriverHandles::all().create(device, size, call);
  }
  return CUDA_SUCCESS;
}

CUresult release_handle(Program& program, const DriverCall& call) {
  if (program.objects.handles.release(call.get<Handle>(0))) return CUDA_SUCCESS;
  DriverHandles::all().forget(call.get<Handle>(0));
  return call.forward();
}

CUresult map_handle(Program& program, const DriverCall& call) {
  const auto memory = program.objects.handles.find(call.get<Handle>(3));
  if (!memory) return call.forward();
  // The driver maps only whole handles, too.
  if (call.get<std::size_t>(1) != memory->size || call.get<std::size_t>(2) != 0)
    return CUDA_ERROR_NOT_SUPPORTED;
  program.objects.handles.map(call.get<CUdeviceptr>(0), memory);
  return CUDA_SUCCESS;
}

CUresult unmap_range(Program& program, const DriverCall& call) {
  program.objects.handles.unmap(call.get<CUdeviceptr>(0), call.get<std::size_t>(1));
  return CUDA_SUCCESS;
}

CUresult set_range_access(Program& program, const DriverCall& call) {
  call.pass_on();
  const std::span rights{call.get<const CUmemAccessDesc*>(2), call.get<std::size_t>(3)};
  program.objects.handles.note_access(call.get<CUdeviceptr>(0), call.get<std::size_t>(1), rights);
  return CUDA_SUCCESS;
}

CUresult get_handle_properties(Program& program, const DriverCall& call) {
  const auto memory = program.objects.handles.find(call.get<Handle>(1));
  if (!memory) return call.forward();
  call.result<CUmemAllocationProp>(0) = memory->properties;
  return CUDA_SUCCESS;
}

CUresult retain_handle(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(1);
  auto& handle = call.result<Handle>(0);
  // Libraries tell memory of `cuMemAlloc` by this refusal.
  if (program.objects.allocations.find_in_arena(address)) return CUDA_ERROR_INVALID_VALUE;
  const std::optional<Handles::Mapping> mapping = program.objects.handles.find_mapping(address);
  if (!mapping) return call.forward();
  handle = program.objects.handles.retain(mapping->memory);
  return CUDA_SUCCESS;
}

}  // namespace

Handlers mapping_handlers() {
  return {{"cuMemCreate", create_handle},
          {"cuMemRelease", release_handle},
          {"cuMemMap", map_handle},
          {"cuMemUnmap", unmap_range},
          {"cuMemSetAccess", set_range_access},
          {"cuMemGetAllocationPropertiesFromHandle", get_handle_properties},
          {"cuMemRetainAllocationHandle", retain_handle}};
}

}  // namespace vmm::run
