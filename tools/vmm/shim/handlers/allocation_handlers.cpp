// Plain, pitched, managed and stream-ordered allocations, and the figures that a program sizes
// itself by.

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// For the calls whose first argument takes the address.
Allocations::AskDriver asking_driver(const DriverCall& call) {
  return [&call] {
    call.pass_on();
    return call.result<CUdeviceptr>(0);
  };
}

CUresult allocate(Program& program, const DriverCall& call) {
  const auto size = call.get<std::size_t>(1);
  auto& address = call.result<CUdeviceptr>(0);
  if (size == 0) return call.forward();
  address = program.objects.allocations.allocate(program.device(current_device()), size,
                                                 asking_driver(call));
  return CUDA_SUCCESS;
}

CUresult allocate_pitched(Program& program, const DriverCall& call) {
  constexpr std::size_t row_alignment = 512;  // As the driver's.
  auto& address = call.result<CUdeviceptr>(0);
  auto& pitch = call.result<std::size_t>(1);
  const auto width = call.get<std::size_t>(2);
  const auto height = call.get<std::size_t>(3);
  const auto element = call.get<unsigned>(4);
  const std::size_t row = round_up(width, row_alignment);
  const bool is_valid = element == 4 || element == 8 || element == 16;
  if (!is_valid || row == 0 || height == 0 || row > unlimited / height) return call.forward();
  pitch = row;
  address = program.objects.allocations.allocate(program.device(current_device()), row * height,
                                                 asking_driver(call));
  return CUDA_SUCCESS;
}

CUresult allocate_managed(Program& program, const DriverCall& call) {
  const auto size = call.get<std::size_t>(1);
  if (size == 0) return call.forward();
  program.objects.allocations.allocate_in_driver(program.device(current_device()), size,
                                                 asking_driver(call));
  return CUDA_SUCCESS;
}

CUresult free_now(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(0);
  const std::optional<Allocation> in_arena = program.objects.allocations.find_in_arena(address);
  if (in_arena && in_arena->address == address && program.objects.contexts.has_capture()) {
    program.objects.allocations.free_when_possible(address);
  } else {
    program.objects.allocations.free(address, std::nullopt, [&] { call.pass_on(); });
  }
  return CUDA_SUCCESS;
}

CUresult free_in_stream_order(Program& program, const DriverCall& call) {
  program.objects.allocations.free(call.get<CUdeviceptr>(0), call.stream(1),
                                   [&] { call.pass_on(); });
  return CUDA_SUCCESS;
}

/// The pools of device memory that the program has seen.
class Pools {
 public:
  struct Pool {
    int device;
    bool can_be_exported;  ///< Only the driver can share a pool with another process.
  };

  static Pools& all() {
    static auto* const pools = new Pools;
    return *pools;
  }

  void set(CUmemoryPool handle, std::optional<Pool> pool) {
    const std::lock_guard lock{mutex_};
    pools_[handle] = pool;
  }

  /// Empty for a pool of host memory, and for one that was imported.
  std::optional<Pool> find(CUmemoryPool handle) {
    const std::lock_guard lock{mutex_};
    const auto found = pools_.find(handle);
    return found != pools_.end() ? found->second : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<CUmemoryPool, std::optional<Pool>> pools_;
};

CUresult create_pool(Program& /*program*/, const DriverCall& call) {
  call.pass_on();
  const auto& properties = *call.get<const CUmemPoolProps*>(1);
  const bool is_on_device = properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                            properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  const Pools::Pool pool{properties.location.id, properties.handleTypes != CU_MEM_HANDLE_TYPE_NONE};
  Pools::all().set(call.result<CUmemoryPool>(0), is_on_device ? std::optional{pool} : std::nullopt);
  return CUDA_SUCCESS;
}

CUresult get_pool_of_device(Program& /*program*/, const DriverCall& call) {
  call.pass_on();
  CUmemoryPool pool = call.result<CUmemoryPool>(0);
  if (!Pools::all().find(pool)) Pools::all().set(pool, Pools::Pool{call.get<int>(1), false});
  return CUDA_SUCCESS;
}

CUresult allocate_from(Program& program, const DriverCall& call, std::optional<Pools::Pool> pool,
                       CUstream stream) {
  const auto size = call.get<std::size_t>(1);
  auto& address = call.result<CUdeviceptr>(0);
  // What a graph allocates is the graph's, at each of its launches.
  if (size == 0 || !pool || Contexts::is_capturing(stream)) return call.forward();
  Device& device = program.device(pool->device);
  const bool can_be_paused = !pool->can_be_exported && pool->device == current_device() &&
                             program.objects.contexts.current_if_own() == nullptr &&
                             device.open_arena() != nullptr;
  address = can_be_paused
                ? program.objects.allocations.allocate_in_stream_order(device, size, stream)
                : program.objects.allocations.allocate_in_driver(device, size, asking_driver(call));
  return CUDA_SUCCESS;
}

CUresult allocate_in_stream_order(Program& program, const DriverCall& call) {
  CUmemoryPool handle = nullptr;
  REAL(cuDeviceGetMemPool)(&handle, current_device());
  const Pools::Pool by_default{current_device(), false};
  return allocate_from(program, call, Pools::all().find(handle).value_or(by_default),
                       call.stream(2));
}

CUresult allocate_from_pool(Program& program, const DriverCall& call) {
  return allocate_from(program, call, Pools::all().find(call.get<CUmemoryPool>(2)), call.stream(3));
}

/// The device whose arena stands in for the pool of the first argument, or null.
Device* device_behind_pool(Program& program, const DriverCall& call) {
  const std::optional<Pools::Pool> pool = Pools::all().find(call.get<CUmemoryPool>(0));
  return pool && !pool->can_be_exported ? &program.device(pool->device) : nullptr;
}

CUresult trim_pool(Program& program, const DriverCall& call) {
  const Device* device = device_behind_pool(program, call);
  if (device != nullptr && device->arena() != nullptr) {
    check(LIBVMM(vmm_trim)(device->arena(), call.get<std::size_t>(1), nullptr));
  }
  return call.forward();
}

CUresult set_pool_access(Program& program, const DriverCall& call) {
  call.pass_on();
  Device* device = device_behind_pool(program, call);
  for (const auto& right :
       std::span{call.get<const CUmemAccessDesc*>(1), call.get<std::size_t>(2)}) {
    const bool grants = right.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                        right.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (device != nullptr && grants) device->grant_access(pooled_tag, right.location.id);
  }
  return CUDA_SUCCESS;
}

CUresult get_pool_attribute(Program& program, const DriverCall& call) {
  call.pass_on();
  const auto attribute = call.get<CUmemPool_attribute>(1);
  const bool is_used = attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
  const Device* device = device_behind_pool(program, call);
  if (device != nullptr && (is_used || attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)) {
    const vmm_statistics pooled = device->statistics(std::array<const char*, 2>{pooled_tag}.data());
    call.result<cuuint64_t>(2) +=
        is_used ? pooled.live_bytes : pooled.resident_bytes + pooled.paused_bytes;
  }
  return CUDA_SUCCESS;
}

/// As if the program were awake, and the other programs had given all that they can.
CUresult get_memory_info(Program& program, const DriverCall& call) {
  std::size_t free = 0;
  std::size_t total = 0;
  check(REAL(cuMemGetInfo)(&free, &total), "cuMemGetInfo");
  const Device& device = program.device(current_device());
  free += Neighbours{device, program.registration.id()}.pausable_bytes();
  free = excess(std::min(free, total), device.statistics().paused_bytes);
  if (device.limit().bytes() != unlimited)
    free = std::min(free, excess(device.limit().bytes(), device.limit().charged_by_group()));
  if (auto* place = call.get<std::size_t*>(0)) *place = free;
  if (auto* place = call.get<std::size_t*>(1)) *place = std::min(total, device.limit().bytes());
  return CUDA_SUCCESS;
}

CUresult get_total_memory(Program& program, const DriverCall& call) {
  call.pass_on();
  auto& total = call.result<std::size_t>(0);
  total = std::min(total, program.device(call.get<int>(1)).limit().bytes());
  return CUDA_SUCCESS;
}

}  // namespace

Handlers allocation_handlers() {
  return {{"cuMemAlloc_v2", allocate},
          {"cuMemAllocPitch_v2", allocate_pitched},
          {"cuMemAllocManaged", allocate_managed},
          {"cuMemFree_v2", free_now},
          {"cuMemAllocAsync", allocate_in_stream_order},
          {"cuMemAllocFromPoolAsync", allocate_from_pool},
          {"cuMemFreeAsync", free_in_stream_order},
          {"cuMemPoolCreate", create_pool},
          {"cuDeviceGetDefaultMemPool", get_pool_of_device},
          {"cuDeviceGetMemPool", get_pool_of_device},
          {"cuMemPoolTrimTo", trim_pool},
          {"cuMemPoolSetAccess", set_pool_access},
          {"cuMemPoolGetAttribute", get_pool_attribute},
          {"cuMemGetInfo_v2", get_memory_info},
          {"cuDeviceTotalMem_v2", get_total_memory}};
}

}  // namespace vmm::run
