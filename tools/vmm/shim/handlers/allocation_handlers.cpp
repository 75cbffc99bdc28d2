// Plain, pitched and managed allocations, frees, and the figures that a program sizes itself by.

#include <algorithm>
#include <limits>
#include <optional>

#include "common/free_memory.hpp"
#include "common/listing_cache.hpp"
#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

CUdeviceptr allocate_plain(Program& program, const DriverCall& call, std::size_t size) {
  call.result<CUdeviceptr>(0) = 0;
  program.objects.captures.check_unsafe_call();
  Device& device = program.device(current_device());
  program.objects.allocations.finish_ordered_frees();  // A program may never wait for its streams.
  return program.objects.with_room(device, size, [&] {
    return program.objects.allocations.allocate(
        device, size, [&](CUdeviceptr& address) { return call.allocate_in_driver(address); });
  });
}

CUresult allocate(Program& program, const DriverCall& call) {
  auto* const address = call.get<CUdeviceptr*>(0);
  const auto size = call.get<std::size_t>(1);
  if (address == nullptr || size == 0) return call.forward();
  try {
    *address = allocate_plain(program, call, size);
  } catch (Shortage& shortage) {
    shortage.is_from_plain_allocation = true;
    throw;
  }
  return CUDA_SUCCESS;
}

CUresult allocate_pitched(Program& program, const DriverCall& call) {
  auto* const address = call.get<CUdeviceptr*>(0);
  auto* const pitch = call.get<std::size_t*>(1);
  const auto height = call.get<std::size_t>(3);
  const auto element = call.get<unsigned>(4);
  const std::size_t row = round_up(call.get<std::size_t>(2), allocation_alignment);
  const bool is_valid = address != nullptr && pitch != nullptr && row != 0 && height != 0 &&
                        (element == 4 || element == 8 || element == 16);
  if (!is_valid) return call.forward();
  const bool overflows = row % allocation_alignment != 0 || row > unlimited / height;
  if (overflows) return call.forward();
  *address = allocate_plain(program, call, row * height);
  *pitch = row;
  return CUDA_SUCCESS;
}

CUresult allocate_managed(Program& program, const DriverCall& call) {
  const auto size = call.get<std::size_t>(1);
  if (size == 0) return call.forward();
  Device& device = program.device(current_device());
  program.objects.with_room(device, size, [&] {
    return program.objects.allocations.allocate_in_driver(
        device, size, [&](CUdeviceptr& address) { return call.allocate_in_driver(address); });
  });
  return CUDA_SUCCESS;
}

/// For an address at which none of the shim's allocations starts.
CUresult free_in_driver(const Program& program, const DriverCall& call) {
  return program.objects.owns({call.get<CUdeviceptr>(0), 1}) ? CUDA_ERROR_INVALID_VALUE
                                                             : call.forward();
}

CUresult free_now(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(0);
  // A free of nothing fails wherever any free does: in some captures, and after a context ends.
  check(call.forward_with(0, 0), "cuMemFree");
  if (!program.objects.pools.free(address, std::nullopt, [&] { return call.forward(); }))
    program.objects.allocations.free(address, [&] { return free_in_driver(program, call); });
  return CUDA_SUCCESS;
}

CUresult free_in_stream_order(Program& program, const DriverCall& call) {
  Objects& objects = program.objects;
  const auto address = call.get<CUdeviceptr>(0);
  // A capture takes only the frees of a graph's own allocations, which the driver has made.
  const std::optional<IdentifiedStream> stream = objects.captures.identify(call.stream(1));
  if (!stream) return call.forward();
  objects.captures.check_unsafe_call();
  if (!objects.pools.free(address, stream, [&] { return call.forward(); }))
    objects.allocations.free(address, stream->handle,
                             [&] { return free_in_driver(program, call); });
  return CUDA_SUCCESS;
}

/// As if the program were awake, and the other programs had given all that they can.
CUresult get_memory_info(Program& program, const DriverCall& call) {
  std::size_t free = 0;
  std::size_t total = 0;
  check(REAL(cuMemGetInfo)(&free, &total), "cuMemGetInfo");
  const Device& device = program.device(current_device());
  device.publish();
  MemoryFigures shown =
      MemoryFigures{free, total}.with_turns(*ListingCache::current(), device.status().uuid);
  if (const Limit& limit = device.limit(); limit.bytes() != unlimited)
    shown = shown.with_limit(limit.bytes(), limit.charged_by_group());
  if (const OverflowLimit& overflow = device.overflow(); overflow.bytes() != 0)
    shown = shown.with_overflow(overflow.bytes(), overflow.charged_by_group());
  if (auto* place = call.get<std::size_t*>(0)) *place = shown.free;
  if (auto* place = call.get<std::size_t*>(1)) *place = shown.total;
  return CUDA_SUCCESS;
}

/// The first version of the call has a size of 32 bits.
template <class Size>
CUresult get_total_memory(Program& program, const DriverCall& call) {
  call.pass_on();
  auto& total = call.result<Size>(0);
  const Device& device = program.device(call.get<int>(1));
  const std::size_t shown =
      std::min<std::size_t>(total, device.limit().bytes()) + device.overflow().bytes();
  total = static_cast<Size>(std::min<std::size_t>(shown, std::numeric_limits<Size>::max()));
  return CUDA_SUCCESS;
}

}  // namespace

Handlers allocation_handlers() {
  return {{"cuMemAlloc_v2", allocate},
          {"cuMemAllocPitch_v2", allocate_pitched},
          {"cuMemAllocManaged", allocate_managed},
          {"cuMemFree_v2", free_now},
          {"cuMemFreeAsync", free_in_stream_order},
          {"cuMemGetInfo_v2", get_memory_info},
          {"cuDeviceTotalMem", get_total_memory<unsigned>},
          {"cuDeviceTotalMem_v2", get_total_memory<std::size_t>}};
}

}  // namespace vmm::run
