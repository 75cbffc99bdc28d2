#pragma once

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "vmm/backend/cuda.hpp"  // NOLINT(misc-header-include-cycle)
#include "vmm/detail/backend/cuda_deep_sleep.hpp"
#include "vmm/detail/backend/cuda_driver.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/error.hpp"
#include "vmm/size.hpp"

#if defined(VMM_COMPILED) && defined(VMM_BACKEND_CUDA)
#define VMM_CUDA_INLINE
#else
#define VMM_CUDA_INLINE inline
#endif

// NOLINTBEGIN(misc-definitions-in-headers)
namespace vmm {

// By number, since the headers of CUDA 12.0 do not have these names.
namespace detail {
/// `CU_MEM_LOCATION_TYPE_HOST_NUMA` and `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`, from CUDA 12.2.
inline constexpr int cuda_host_numa_location = 3;
inline constexpr int cuda_host_numa_id = 134;
/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED`, which came later.
inline constexpr int cuda_host_numa_supported = 141;
}  // namespace detail

struct Cuda::Awake : detail::CudaDeepSleep::Awake {};

/// What a `Scope` holds. The functions here keep theirs on the stack.
class Cuda::LocalScope {
 public:
  explicit LocalScope(const Context& wanted) {
    CUcontext current = nullptr;
    api_.check(api_.current_context(&current), "cuCtxGetCurrent");
    pushed_ = current != wanted.context;
    if (pushed_) api_.check(api_.push_context(wanted.context), "cuCtxPushCurrent");
    api_.exchange_capture_mode(&mode_);
  }
  LocalScope(const LocalScope&) = delete;
  LocalScope& operator=(const LocalScope&) = delete;
  ~LocalScope() {
    api_.exchange_capture_mode(&mode_);
    if (pushed_) api_.pop_context(nullptr);
  }

 private:
  const Awake awake_;
  const detail::CudaDriver& api_ = api();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_ = false;
};

VMM_CUDA_INLINE Cuda::Scope::Scope(const Context& wanted)
    : scope_(std::make_shared<LocalScope>(wanted)) {}

VMM_CUDA_INLINE void Cuda::DeepSleep::begin() { detail::CudaDeepSleep::begin(); }
VMM_CUDA_INLINE void Cuda::DeepSleep::end() { detail::CudaDeepSleep::end(); }
VMM_CUDA_INLINE bool Cuda::DeepSleep::is_asleep() noexcept {
  return detail::CudaDeepSleep::is_asleep();
}
VMM_CUDA_INLINE std::size_t Cuda::DeepSleep::needed_bytes(int ordinal) {
  return detail::CudaDeepSleep::needed_bytes(ordinal);
}
VMM_CUDA_INLINE std::size_t Cuda::DeepSleep::free_bytes(int ordinal) {
  return detail::CudaDeepSleep::free_bytes(ordinal);
}

VMM_CUDA_INLINE int Cuda::device_count() {
  const Awake awake;
  int count = 0;
  api().check(api().device_count(&count), "cuDeviceGetCount");
  return count;
}

VMM_CUDA_INLINE int Cuda::current_device() {
  const Awake awake;
  CUcontext context = nullptr;
  api().check(api().current_context(&context), "cuCtxGetCurrent");
  CUdevice device = 0;
  if (context != nullptr) api().check(api().current_device(&device), "cuCtxGetDevice");
  return device;
}

VMM_CUDA_INLINE Cuda::Context Cuda::open(int ordinal) {
  const Awake awake;
  Context c;
  api().check(api().device(&c.device, ordinal), "cuDeviceGet");
  if (!has(c, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
    detail::fail(Cause::unavailable,
                 "CUDA device " + std::to_string(ordinal) + " has no virtual memory management");
  }
  api().check(api().retain_context(&c.context, c.device), "cuDevicePrimaryCtxRetain");
  return c;
}

VMM_CUDA_INLINE std::size_t Cuda::granularity(const Context& c) {
  const Awake awake;
  const CUmemAllocationProp properties = describe(c, {});
  std::size_t size = 0;
  api().check(api().granularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
              "cuMemGetAllocationGranularity");
  return size;
}

VMM_CUDA_INLINE Capabilities Cuda::capabilities(const Context& c) {
  const Awake awake;
  std::array<char, 32> bus{};
  api().bus_id(bus.data(), static_cast<int>(bus.size() - 1), c.device);
  return {.shareable = has(c, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
          .rdma = has(c, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
          .numa_node = detail::numa_node_of(bus.data()),
          .offloading = can_offload(c)};
}

VMM_CUDA_INLINE MemoryInfo Cuda::memory_info(const Context& c) {
  MemoryInfo info;
  call(c, "cuMemGetInfo", api().memory_info, &info.free, &info.total);
  return info;
}

VMM_CUDA_INLINE bool Cuda::can_access(const Context& c, const Context& owner) {
  const Awake awake;
  int can = 0;
  return api().can_access_peer(&can, c.device, owner.device) == CUDA_SUCCESS && can != 0;
}

VMM_CUDA_INLINE void Cuda::synchronize_device(const Context& c) {
  call(c, "cuCtxSynchronize", api().synchronize_context);
}

VMM_CUDA_INLINE Cuda::Handle Cuda::create(const Context& c, std::size_t size,
                                          MemoryProperties wanted) {
  const Awake awake;
  const CUmemAllocationProp properties = describe(c, wanted);
  if (wanted.location == Location::host) return create_on_host(size, properties);
  Handle handle = 0;
  const CUresult result = api().create(&handle, size, &properties, 0);
  api().check(result, "cuMemCreate", size, Resource::device,
              result == CUDA_ERROR_OUT_OF_MEMORY ? memory_info(c).free : 0);
  return handle;
}

VMM_CUDA_INLINE void Cuda::release(const Context& /*unused*/, Handle handle) {
  const Awake awake;
  // First, since the driver may use the value again at once.
  detail::CudaUnrestorableHandles::get().remove(handle);
  api().check(api().release(handle), "cuMemRelease");
}

VMM_CUDA_INLINE int Cuda::export_handle(const Context& c, Handle handle) {
  int fd = -1;
  call(c, "cuMemExportToShareableHandle", api().export_handle, &fd, handle,
       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ULL);
  return fd;
}

VMM_CUDA_INLINE Cuda::Handle Cuda::import_handle(const Context& c, int fd, std::size_t /*size*/) {
  const Awake awake;
  Handle handle = 0;
  call(c, "cuMemImportFromShareableHandle", api().import_handle, &handle,
       reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)),
       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return rule_out_deep_sleep(handle, Location::device);
}

VMM_CUDA_INLINE std::byte* Cuda::reserve(const Context& /*unused*/, std::size_t size,
                                         std::byte* hint) {
  const Awake awake;
  CUdeviceptr address = 0;
  const CUdeviceptr wanted = hint != nullptr ? detail::address_of(hint) : high_hint(size);
  CUresult result = api().reserve(&address, size, 0, wanted, 0);
  if (result != CUDA_SUCCESS && hint == nullptr) result = api().reserve(&address, size, 0, 0, 0);
  // The size is aligned, so "invalid" can only mean too large.
  if (result == CUDA_ERROR_INVALID_VALUE) {
    throw OutOfMemory(Resource::address_space, "cuMemAddressReserve", size, 0, result);
  }
  api().check(result, "cuMemAddressReserve", size, Resource::address_space);
  return reinterpret_cast<std::byte*>(address);
}

VMM_CUDA_INLINE void Cuda::unreserve(const Context& /*unused*/, std::byte* address,
                                     std::size_t size) {
  const Awake awake;
  api().check(api().unreserve(detail::address_of(address), size), "cuMemAddressFree", size);
}

VMM_CUDA_INLINE void Cuda::map(const Context& /*unused*/, std::byte* address, std::size_t size,
                               Handle handle) {
  const Awake awake;
  api().check(api().map(detail::address_of(address), size, 0, handle, 0), "cuMemMap", size);
}

VMM_CUDA_INLINE void Cuda::set_access(const Context& /*unused*/, std::byte* address,
                                      std::size_t size, const Context& user, Access access) {
  const Awake awake;
  CUmemAccessDesc rights{};
  rights.location = location_of(user);
  rights.flags = access == Access::read_write ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                 : access == Access::read     ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                              : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  api().check(api().set_access(detail::address_of(address), size, &rights, 1), "cuMemSetAccess",
              size);
}

VMM_CUDA_INLINE void Cuda::allow_host_reads(const Context& c, std::byte* address,
                                            std::size_t size) {
  const Awake awake;
  CUmemAccessDesc rights{};
  rights.location = host_location_near(c);
  rights.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;  // The form that is known to be granted.
  api().check(api().set_access(detail::address_of(address), size, &rights, 1),
              "cuMemSetAccess for the host", size, Resource::host);
}

VMM_CUDA_INLINE void Cuda::unmap(const Context& /*unused*/, std::byte* address, std::size_t size) {
  const Awake awake;
  api().check(api().unmap(detail::address_of(address), size), "cuMemUnmap", size);
}

VMM_CUDA_INLINE std::byte* Cuda::register_host(const Context& c, std::byte* data,
                                               std::size_t size) {
  const LocalScope scope{c};
  api().check(
      api().register_host(data, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
      "cuMemHostRegister", size, Resource::host);
  CUdeviceptr view = 0;
  const CUresult result = api().device_pointer(&view, data, 0);
  if (result != CUDA_SUCCESS) api().unregister_host(data);
  api().check(result, "cuMemHostGetDevicePointer", size);
  return reinterpret_cast<std::byte*>(view);
}

VMM_CUDA_INLINE void Cuda::unregister_host(const Context& c, std::byte* data) {
  call(c, "cuMemHostUnregister", api().unregister_host, data);
}

// Making streams until driver 580 had no memory left ended in a corrupt heap, so it stops short.
VMM_CUDA_INLINE Cuda::Stream Cuda::create_stream(const Context& c) {
  if (const std::size_t free = memory_info(c).free; free < stream_bytes) {
    throw OutOfMemory(Resource::device, "cuStreamCreate", stream_bytes, free,
                      CUDA_ERROR_OUT_OF_MEMORY);
  }
  Stream stream = nullptr;
  call(c, "cuStreamCreate", api().create_stream, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

VMM_CUDA_INLINE void Cuda::destroy_stream(const Context& c, Stream stream) {
  call(c, "cuStreamDestroy", api().destroy_stream, stream);
}

VMM_CUDA_INLINE void Cuda::synchronize_stream(const Context& c, Stream stream) {
  call(c, "cuStreamSynchronize", api().synchronize_stream, stream);
}

VMM_CUDA_INLINE void Cuda::copy(const Context& c, void* to, const void* from, std::size_t size,
                                Stream stream) {
  const LocalScope scope{c};
  api().check(api().copy(detail::address_of(to), detail::address_of(from), size, stream),
              "cuMemcpyAsync", size);
}

VMM_CUDA_INLINE void Cuda::fill(const Context& c, void* to, std::byte value, std::size_t size,
                                Stream stream) {
  const LocalScope scope{c};
  api().check(api().fill(detail::address_of(to), static_cast<unsigned char>(value), size, stream),
              "cuMemsetD8Async", size);
}

VMM_CUDA_INLINE Cuda::Event Cuda::create_event(const Context& c) {
  Event event = nullptr;
  call(c, "cuEventCreate", api().create_event, &event, CU_EVENT_DISABLE_TIMING);
  return event;
}

VMM_CUDA_INLINE void Cuda::destroy_event(const Context& c, Event event) {
  call(c, "cuEventDestroy", api().destroy_event, event);
}

VMM_CUDA_INLINE void Cuda::record(const Context& c, Event event, Stream stream) {
  const Awake awake;
  api().check(on_stream(c, stream, api().record, event, stream), "cuEventRecord");
}

VMM_CUDA_INLINE bool Cuda::is_complete(const Context& c, Event event) {
  const LocalScope scope{c};
  const CUresult result = api().query_event(event);
  if (result != CUDA_ERROR_NOT_READY) api().check(result, "cuEventQuery");
  return result == CUDA_SUCCESS;
}

VMM_CUDA_INLINE void Cuda::synchronize_event(const Context& c, Event event) {
  call(c, "cuEventSynchronize", api().synchronize_event, event);
}

VMM_CUDA_INLINE void Cuda::wait(const Context& c, Stream stream, Event event) {
  call(c, "cuStreamWaitEvent", api().wait, stream, event, 0U);
}

VMM_CUDA_INLINE bool Cuda::find_id(const Context& c, Stream stream, std::uint64_t& id) {
  const Awake awake;
  // In this order: asking a capturing stream for its id cancels the capture.
  const detail::CudaDriver& driver = api();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = on_stream(c, stream, driver.is_capturing, stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return false;
  driver.check(result, "cuStreamIsCapturing");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) return false;
  unsigned long long found = 0;
  driver.check(on_stream(c, stream, driver.stream_id, stream, &found), "cuStreamGetId");
  id = found;
  return true;
}

inline const detail::CudaDriver& Cuda::api() { return detail::CudaDriver::get(); }

/// With no hint, the driver hands out addresses of only 34 bits. In a kernel's parameters those
/// cannot be told from two small integers, so nobody could find out which memory a graph uses.
/// So the hint is a range that the kernel has free, and those are high. The driver refuses some
/// hints that are taken. Zero if there is no such range.
///
/// The driver rounds the hint and the size up to 32 MiB. If that range is not free, it searches
/// /proc/self/maps for another, which takes milliseconds in a process with many mappings.
inline CUdeviceptr Cuda::high_hint(std::size_t size) {
  constexpr std::size_t unit = 32_MiB;
  const std::size_t padded = detail::round_up(size, unit) + unit;
  void* const range =
      ::mmap(nullptr, padded, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) return 0;
  ::munmap(range, padded);
  return detail::round_up(detail::address_of(range), unit);
}

template <class Function, class... Args>
void Cuda::call(const Context& c, const char* what, Function function, Args... args) {
  api().check(in_scope(c, function, args...), what);
}

/// For the calls behind every stream-ordered allocation. A stream that was created carries its
/// context, so they can mostly do without a `Scope`, which would make them a quarter slower.
template <class Function, class... Args>
CUresult Cuda::on_stream(const Context& c, Stream stream, Function function, Args... args) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    const CUresult result = function(args...);
    if (result != CUDA_ERROR_INVALID_CONTEXT) return result;
  }
  return in_scope(c, function, args...);
}

template <class Function, class... Args>
[[gnu::noinline]] CUresult Cuda::in_scope(const Context& c, Function function, Args... args) {
  const LocalScope scope{c};
  return function(args...);
}

/// A query that fails means no.
inline bool Cuda::has(const Context& c, CUdevice_attribute attribute) {
  return query(c, attribute).value_or(0) != 0;
}

/// Empty if the driver does not know the attribute.
inline std::optional<int> Cuda::query(const Context& c, int attribute) {
  int value = 0;
  const CUresult result =
      api().attribute(&value, static_cast<CUdevice_attribute>(attribute), c.device);
  return result == CUDA_SUCCESS ? std::optional{value} : std::nullopt;
}

/// A driver that is too old to be asked can do it if it knows of host nodes at all.
inline bool Cuda::can_offload(const Context& c) {
  const std::optional<int> supported = query(c, detail::cuda_host_numa_supported);
  return supported ? *supported != 0 : query(c, detail::cuda_host_numa_id).has_value();
}

inline CUmemLocation Cuda::location_of(const Context& c) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = c.device;
  return location;
}

/// Without NUMA the device's node is -1, and the location's must be 0.
inline CUmemLocation Cuda::host_location_near(const Context& c) {
  CUmemLocation location{};
  location.type = static_cast<CUmemLocationType>(detail::cuda_host_numa_location);
  location.id = std::max(query(c, detail::cuda_host_numa_id).value_or(0), 0);
  return location;
}

/// The driver is reported to refuse a node on which it sees no CPU, and a container may hide those
/// of the device's node. The calling thread's node has one.
inline Cuda::Handle Cuda::create_on_host(std::size_t size, CUmemAllocationProp properties) {
  Handle handle = 0;
  CUresult result = api().create(&handle, size, &properties, 0);
  const int own_node = detail::numa_node_of_this_thread();
  const bool is_refused = result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY;
  if (is_refused && own_node != properties.location.id) {
    properties.location.id = own_node;
    result = api().create(&handle, size, &properties, 0);
  }
  api().check(result, "cuMemCreate on the host", size, Resource::host);
  return rule_out_deep_sleep(handle, Location::host);
}

/// For a new handle that is imported, or is on the host. A failure releases it.
inline Cuda::Handle Cuda::rule_out_deep_sleep(Handle handle, Location location) try {
  using Kind = detail::CudaUnrestorableHandles::Kind;
  detail::CudaUnrestorableHandles::get().add(
      handle, location == Location::host ? Kind::on_host : Kind::imported);
  return handle;
} catch (...) {
  api().release(handle);
  throw;
}

inline CUmemAllocationProp Cuda::describe(const Context& c, MemoryProperties wanted) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = wanted.location == Location::host ? host_location_near(c) : location_of(c);
  properties.requestedHandleTypes =
      wanted.shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE;
  properties.allocFlags.gpuDirectRDMACapable = wanted.rdma ? 1 : 0;
  return properties;
}

}  // namespace vmm
// NOLINTEND(misc-definitions-in-headers)

#undef VMM_CUDA_INLINE
