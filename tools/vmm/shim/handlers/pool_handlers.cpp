// Pools and stream-ordered allocation. The driver gets every call about a pool's settings first.

#include <cstring>
#include <optional>
#include <span>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// `CUmemPoolProps`, with the members that older toolkits have as reserved bytes.
struct PoolProperties {
  CUmemAllocationType type;
  CUmemAllocationHandleType handle_types;
  CUmemLocation location;
  void* security_attributes;
  std::size_t max_size;
  unsigned short usage;
  unsigned char is_for_rdma;
};
static_assert(sizeof(PoolProperties) <= sizeof(CUmemPoolProps));

/// From `CU_MEM_LOCATION_TYPE_HOST` to `..._HOST_NUMA_CURRENT`, which older toolkits lack.
constexpr int first_host_location = 2;
constexpr int last_host_location = 4;

/// A pool of host memory is left to the driver, and is not counted.
void add_pool(Program& program, CUmemoryPool pool, CUmemLocation location, CUmemAllocationType type,
              Pools::Options options) {
  const bool is_on_device = location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  const bool is_on_host =
      location.type >= first_host_location && location.type <= last_host_location;
  const bool is_pinned = type == CU_MEM_ALLOCATION_TYPE_PINNED;
  if (is_pinned && is_on_host) return program.objects.note_host_memory();
  options.is_ordinary = options.is_ordinary && is_pinned && is_on_device;
  const int ordinal = is_on_device ? location.id : current_device_if_any().value_or(0);
  program.objects.pools.add(pool, program.device(ordinal), options);
}

CUresult create_pool(Program& program, const DriverCall& call) {
  call.pass_on();
  PoolProperties properties{};
  std::memcpy(&properties, call.get<const void*>(1), sizeof properties);
  const bool is_ordinary = properties.handle_types == CU_MEM_HANDLE_TYPE_NONE &&
                           properties.usage == 0 && properties.is_for_rdma == 0;
  add_pool(program, call.result<CUmemoryPool>(0), properties.location, properties.type,
           {is_ordinary, properties.max_size});
  return CUDA_SUCCESS;
}

// A pool that one of these two gives for the first time is a default one.

CUresult get_pool_of_device(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.pools.add(call.result<CUmemoryPool>(0), program.device(call.get<int>(1)), {});
  return CUDA_SUCCESS;
}

CUresult get_pool_of_location(Program& program, const DriverCall& call) {
  call.pass_on();
  add_pool(program, call.result<CUmemoryPool>(0), *call.get<const CUmemLocation*>(1),
           call.get<CUmemAllocationType>(2), {});
  return CUDA_SUCCESS;
}

CUresult destroy_pool(Program& program, const DriverCall& call) {
  program.objects.pools.destroy(call.get<CUmemoryPool>(0), [&] { return call.forward(); });
  return CUDA_SUCCESS;
}

/// Nothing if the driver is to refuse the call, or to make it a node of a graph.
std::optional<IdentifiedStream> stream_to_allocate_on(const Program& program,
                                                      const DriverCall& call, std::size_t index) {
  if (call.get<CUdeviceptr*>(0) == nullptr || call.get<std::size_t>(1) == 0) return std::nullopt;
  const auto stream = program.objects.captures.identify(call.stream(index));
  if (stream) {
    call.result<CUdeviceptr>(0) = 0;
    program.objects.captures.check_unsafe_call();
  }
  return stream;
}

/// The driver may refuse the node of a graph for lack of room, too.
CUresult leave_to_driver(Program& program, const DriverCall& call, std::size_t stream_index) {
  const CUresult result = call.forward();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  REAL(cuStreamIsCapturing)(call.stream(stream_index), &status);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return result;
  const Device& device = program.device(device_of(context_of(call.stream(stream_index))));
  const auto size = call.get<std::size_t>(1);
  if (size > device.free_bytes()) throw Shortage{device.ordinal(), size};
  return result;
}

CUresult allocate_from(Program& program, const DriverCall& call, CUmemoryPool pool,
                       const Device& device, IdentifiedStream stream) {
  const auto size = call.get<std::size_t>(1);
  call.result<CUdeviceptr>(0) = program.objects.with_room(device, size, [&] {
    return program.objects.pools.allocate(
        pool, size, stream, [&](CUdeviceptr& address) { return call.allocate_in_driver(address); });
  });
  return CUDA_SUCCESS;
}

CUresult allocate_from_pool(Program& program, const DriverCall& call) {
  auto* const pool = call.get<CUmemoryPool>(2);
  const std::optional<IdentifiedStream> stream = stream_to_allocate_on(program, call, 3);
  const Device* device = program.objects.pools.device_of(pool);
  return stream && device != nullptr ? allocate_from(program, call, pool, *device, *stream)
                                     : leave_to_driver(program, call, 3);
}

/// It takes from the current pool of the stream's device, whatever the thread's is.
CUresult allocate_in_stream_order(Program& program, const DriverCall& call) {
  const std::optional<IdentifiedStream> stream = stream_to_allocate_on(program, call, 2);
  if (!stream) return leave_to_driver(program, call, 2);
  Device& device = program.device(
      program.objects.device_count() == 1 ? 0 : device_of(context_of(stream->handle)));
  CUmemoryPool pool = nullptr;
  if (REAL(cuDeviceGetMemPool)(&pool, device.ordinal()) != CUDA_SUCCESS) return call.forward();
  program.objects.pools.add(pool, device, {});
  return allocate_from(program, call, pool, device, *stream);
}

CUresult trim_pool(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.pools.trim(call.get<CUmemoryPool>(0), call.get<std::size_t>(1));
  return CUDA_SUCCESS;
}

CUresult set_pool_access(Program& program, const DriverCall& call) {
  call.pass_on();
  const std::span changes{call.get<const CUmemAccessDesc*>(1), call.get<std::size_t>(2)};
  program.objects.pools.set_access(call.get<CUmemoryPool>(0), changes);
  return CUDA_SUCCESS;
}

CUresult set_pool_attribute(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.pools.set_attribute(call.get<CUmemoryPool>(0), call.get<CUmemPool_attribute>(1),
                                      call.get<const void*>(2));
  return CUDA_SUCCESS;
}

CUresult get_pool_attribute(Program& program, const DriverCall& call) {
  call.pass_on();
  if (const auto value = program.objects.pools.statistic(call.get<CUmemoryPool>(0),
                                                         call.get<CUmemPool_attribute>(1))) {
    call.result<cuuint64_t>(2) = *value;
  }
  return CUDA_SUCCESS;
}

/// The driver applies release thresholds at the end of these calls.
CUresult wait_for_work(Program& program, const DriverCall& call) {
  const CUresult result = call.forward();
  if (result == CUDA_SUCCESS) program.objects.note_synchronization();
  return result;
}

}  // namespace

Handlers pool_handlers() {
  return {{"cuMemPoolCreate", create_pool},
          {"cuMemPoolDestroy", destroy_pool},
          {"cuDeviceGetDefaultMemPool", get_pool_of_device},
          {"cuDeviceGetMemPool", get_pool_of_device},
          {"cuMemGetDefaultMemPool", get_pool_of_location},
          {"cuMemGetMemPool", get_pool_of_location},
          {"cuMemAllocAsync", allocate_in_stream_order},
          {"cuMemAllocFromPoolAsync", allocate_from_pool},
          {"cuMemPoolTrimTo", trim_pool},
          {"cuMemPoolSetAccess", set_pool_access},
          {"cuMemPoolSetAttribute", set_pool_attribute},
          {"cuMemPoolGetAttribute", get_pool_attribute},
          {"cuCtxSynchronize*", wait_for_work},
          {"cuEventSynchronize*", wait_for_work},
          {"cuStreamSynchronize*", wait_for_work}};
}

}  // namespace vmm::run
