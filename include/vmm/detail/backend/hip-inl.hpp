#pragma once

#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "vmm/backend/hip.hpp"  // NOLINT(misc-header-include-cycle)
#include "vmm/detail/backend/driver_error.hpp"
#include "vmm/detail/backend/hip_access.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/error.hpp"

#if defined(VMM_COMPILED) && defined(VMM_BACKEND_HIP)
#define VMM_HIP_INLINE
#else
#define VMM_HIP_INLINE inline
#endif

// NOLINTBEGIN(misc-definitions-in-headers)
namespace vmm {

VMM_HIP_INLINE int Hip::device_count() {
  int count = 0;
  check(hipGetDeviceCount(&count), "hipGetDeviceCount");
  return count;
}

VMM_HIP_INLINE int Hip::current_device() {
  int device = 0;
  check(hipGetDevice(&device), "hipGetDevice");
  return device;
}

VMM_HIP_INLINE Hip::Context Hip::open(int ordinal) {
  int version = 0;
  check(hipRuntimeGetVersion(&version), "hipRuntimeGetVersion");
  const Context c{ordinal, version / 10'000'000 * 100 + version / 100'000 % 100};
  if (c.version < 604) {
    detail::fail(Cause::unavailable,
                 "ROCm 6.4 or later is needed, since older ones do not give " +
                     ("released memory back; this is " + std::to_string(c.version / 100)) + "." +
                     std::to_string(c.version % 100));
  }
  const Scope scope{c};
  int supported = 0;
  if (hipDeviceGetAttribute(&supported, hipDeviceAttributeVirtualMemoryManagementSupported,
                            ordinal) != hipSuccess ||
      supported == 0) {
    detail::fail(Cause::unavailable,
                 "HIP device " + std::to_string(ordinal) + " has no virtual memory management");
  }
  [[maybe_unused]] static const bool watching = (detail::Process::watch_exit(), true);
  return c;
}

VMM_HIP_INLINE std::size_t Hip::granularity(const Context& c) {
  const hipMemAllocationProp properties = describe(c, {});
  std::size_t size = 0;
  call(c, "hipMemGetAllocationGranularity", hipMemGetAllocationGranularity, &size, &properties,
       hipMemAllocationGranularityRecommended);
  return std::max(size, detail::hip_smallest_page);
}

VMM_HIP_INLINE Capabilities Hip::capabilities(const Context& c) {
  const Scope scope{c};
  std::array<char, 32> bus{};
  static_cast<void>(hipDeviceGetPCIBusId(bus.data(), static_cast<int>(bus.size() - 1), c.device));
  return {.shareable = true,
          .rdma = false,
          .numa_node = detail::numa_node_of(bus.data()),
          .hoards_reserved = c.version == 702,
          .offloading = c.version >= 702};
}

VMM_HIP_INLINE MemoryInfo Hip::memory_info(const Context& c) {
  MemoryInfo info;
  call(c, "hipMemGetInfo", hipMemGetInfo, &info.free, &info.total);
  return info;
}

VMM_HIP_INLINE bool Hip::can_access(const Context& c, const Context& owner) {
  const Scope scope{c};
  int can = 0;
  return hipDeviceCanAccessPeer(&can, c.device, owner.device) == hipSuccess && can != 0;
}

VMM_HIP_INLINE void Hip::synchronize_device(const Context& c) {
  call(c, "hipDeviceSynchronize", hipDeviceSynchronize);
}

VMM_HIP_INLINE Hip::Handle Hip::create(const Context& c, std::size_t size,
                                       MemoryProperties wanted) {
  const Scope scope{c};
  const hipMemAllocationProp properties = describe(c, wanted);
  Handle handle = nullptr;
  const hipError_t result = hipMemCreate(&handle, size, &properties, 0);
  if (result == hipErrorOutOfMemory) {
    // 7.14 holds a descriptor per handle, and says "out of memory" when there are none left.
    const detail::FileDescriptor probe{::open("/", O_PATH | O_CLOEXEC), "hipMemCreate"};
    if (wanted.location == Location::host) {
      check(result, "hipMemCreate on the host", size, Resource::host);
    }
    detail::fail_driver(result, hipGetErrorName(result), "hipMemCreate", size, Resource::device,
                        memory_info(c).free);
  }
  check(result, "hipMemCreate", size);
  return handle;
}

VMM_HIP_INLINE void Hip::release(const Context& c, Handle handle) {
  call(c, "hipMemRelease", hipMemRelease, handle);
}

VMM_HIP_INLINE int Hip::export_handle(const Context& c, Handle handle) {
  int fd = -1;
  call(c, "hipMemExportToShareableHandle", hipMemExportToShareableHandle, &fd, handle,
       hipMemHandleTypePosixFileDescriptor, 0ULL);
  return fd;
}

VMM_HIP_INLINE Hip::Handle Hip::import_handle(const Context& c, int fd, std::size_t /*size*/) {
  // Up to 7.0 the argument points to the descriptor. From 7.1 it is the descriptor, and then 0
  // is taken for a null pointer.
  const detail::FileDescriptor nonzero{::fcntl(fd, F_DUPFD_CLOEXEC, 1), "import"};
  int value = nonzero.get();
  void* argument =
      c.version < 701 ? &value : reinterpret_cast<void*>(static_cast<std::intptr_t>(value));
  Handle handle = nullptr;
  call(c, "hipMemImportFromShareableHandle", hipMemImportFromShareableHandle, &handle, argument,
       hipMemHandleTypePosixFileDescriptor);
  return handle;
}

VMM_HIP_INLINE std::byte* Hip::reserve(const Context& c, std::size_t size, std::byte* hint) {
  const Scope scope{c};
  void* address = nullptr;
  check(hipMemAddressReserve(&address, size, 0, hint, 0), "hipMemAddressReserve", size,
        Resource::address_space);
  return static_cast<std::byte*>(address);
}

VMM_HIP_INLINE void Hip::unreserve(const Context& c, std::byte* address, std::size_t size) {
  call(c, "hipMemAddressFree", hipMemAddressFree, address, size);
}

VMM_HIP_INLINE void Hip::map(const Context& c, std::byte* address, std::size_t size,
                             Handle handle) {
  const Scope scope{c};
  check(hipMemMap(address, size, 0, handle, 0), "hipMemMap", size);
  // Up to 7.2 a failed map reports success, and on 6.4 unmapping it would crash.
  if (!detail::hip_access_at(c.device, address + size - 1)) {
    detail::fail(Cause::driver,
                 "hipMemMap reported success but mapped nothing for " + format_size(size));
  }
}

VMM_HIP_INLINE void Hip::set_access(const Context& c, std::byte* address, std::size_t size,
                                    const Context& user, Access access) {
  const Scope scope{c};
  hipMemAccessDesc rights{};
  rights.location = detail::hip_location(user.device);
  rights.flags = access == Access::read_write ? hipMemAccessFlagsProtReadWrite
                 : access == Access::read     ? hipMemAccessFlagsProtRead
                                              : hipMemAccessFlagsProtNone;
  check(hipMemSetAccess(address, size, &rights, 1), "hipMemSetAccess", size);
}

VMM_HIP_INLINE void Hip::unmap(const Context& c, std::byte* address, std::size_t size) {
  call(c, "hipMemUnmap", hipMemUnmap, address, size);
  if (c.version < 702) return;
  // 7.2 leaves an inaccessible CPU mapping of the memory behind, which keeps it allocated. This
  // puts back the anonymous mapping that a reservation is, in one step, as AMD's fix does. Which
  // release first has that fix is not known. If this fails, a pause sees it in the free memory.
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  [[maybe_unused]] const void* const placed = ::mmap(address, size, PROT_NONE, flags, -1, 0);
}

VMM_HIP_INLINE std::byte* Hip::register_host(const Context& c, std::byte* data, std::size_t size) {
  const Scope scope{c};
  const hipError_t pinned =
      hipHostRegister(data, size, hipHostRegisterPortable | hipHostRegisterMapped);
  if (pinned == hipErrorInvalidValue && c.version < 700) {  // 6.4's word for every failure.
    throw OutOfMemory(Resource::host, "hipHostRegister gave hipErrorInvalidValue", size, 0, pinned);
  }
  check(pinned, "hipHostRegister", size, Resource::host);
  void* view = nullptr;
  const hipError_t result = hipHostGetDevicePointer(&view, data, 0);
  if (result != hipSuccess) static_cast<void>(hipHostUnregister(data));
  check(result, "hipHostGetDevicePointer", size);
  return static_cast<std::byte*>(view);
}

VMM_HIP_INLINE void Hip::unregister_host(const Context& c, std::byte* data) {
  call(c, "hipHostUnregister", hipHostUnregister, data);
}

VMM_HIP_INLINE Hip::Stream Hip::create_stream(const Context& c) {
  Stream stream = nullptr;
  call(c, "hipStreamCreateWithFlags", hipStreamCreateWithFlags, &stream,
       unsigned{hipStreamNonBlocking});
  return stream;
}

VMM_HIP_INLINE void Hip::destroy_stream(const Context& c, Stream stream) {
  call(c, "hipStreamDestroy", hipStreamDestroy, stream);
}

VMM_HIP_INLINE void Hip::synchronize_stream(const Context& c, Stream stream) {
  call(c, "hipStreamSynchronize", hipStreamSynchronize, stream);
}

VMM_HIP_INLINE std::optional<std::uint64_t> Hip::identify(const Context& c, Stream stream) {
  const Scope scope{c};
  hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
  const hipError_t result = hipStreamIsCapturing(stream, &status);
  if (result == hipErrorStreamCaptureImplicit) return std::nullopt;
  check(result, "hipStreamIsCapturing");
  if (status != hipStreamCaptureStatusNone) return std::nullopt;
  return detail::address_of(stream);
}

VMM_HIP_INLINE void Hip::copy(const Context& c, void* to, const void* from, std::size_t size,
                              Stream stream) {
  const Scope scope{c};
  detail::check_hip_access(c.device, from, size, Access::read);
  detail::check_hip_access(c.device, to, size, Access::read_write);
  check(hipMemcpyAsync(to, from, size, hipMemcpyDefault, stream), "hipMemcpyAsync", size);
}

VMM_HIP_INLINE void Hip::fill(const Context& c, void* to, std::byte value, std::size_t size,
                              Stream stream) {
  const Scope scope{c};
  detail::check_hip_access(c.device, to, size, Access::read_write);
  check(hipMemsetAsync(to, static_cast<int>(value), size, stream), "hipMemsetAsync", size);
}

VMM_HIP_INLINE Hip::Event Hip::create_event(const Context& c) {
  Event event = nullptr;
  call(c, "hipEventCreateWithFlags", hipEventCreateWithFlags, &event,
       unsigned{hipEventDisableTiming});
  return event;
}

VMM_HIP_INLINE void Hip::destroy_event(const Context& c, Event event) {
  call(c, "hipEventDestroy", hipEventDestroy, event);
}

VMM_HIP_INLINE void Hip::record(const Context& c, Event event, Stream stream) {
  const Scope scope{c};
  check(hipEventRecord(event, stream), "hipEventRecord");
}

VMM_HIP_INLINE bool Hip::is_complete(const Context& c, Event event) {
  const Scope scope{c};
  const hipError_t result = hipEventQuery(event);
  if (result != hipErrorNotReady) check(result, "hipEventQuery");
  return result == hipSuccess;
}

VMM_HIP_INLINE void Hip::synchronize_event(const Context& c, Event event) {
  call(c, "hipEventSynchronize", hipEventSynchronize, event);
}

VMM_HIP_INLINE void Hip::wait(const Context& c, Stream stream, Event event) {
  call(c, "hipStreamWaitEvent", hipStreamWaitEvent, stream, event, 0U);
}

VMM_HIP_INLINE void Hip::check(hipError_t result, const char* what, std::size_t bytes,
                               Resource memory) {
  if (result != hipSuccess) {
    detail::fail_driver(result, hipGetErrorName(result), what, bytes, memory);
  }
}

template <class Function, class... Args>
void Hip::call(const Context& c, const char* what, Function function, Args... args) {
  const Scope scope{c};
  check(function(args...), what);
}

inline hipMemAllocationProp Hip::describe(const Context& c, MemoryProperties wanted) {
  hipMemAllocationProp properties{};
  properties.type = hipMemAllocationTypePinned;
  properties.location = wanted.location == Location::host ? detail::hip_host_location()
                                                          : detail::hip_location(c.device);
  properties.requestedHandleType =
      wanted.shareable ? hipMemHandleTypePosixFileDescriptor : hipMemHandleTypeNone;
  return properties;
}

}  // namespace vmm
// NOLINTEND(misc-definitions-in-headers)

#undef VMM_HIP_INLINE
