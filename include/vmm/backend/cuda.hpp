#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/cuda_deep_sleep.hpp"
#include "vmm/detail/backend/cuda_driver.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/error.hpp"
#include "vmm/size.hpp"

namespace vmm {

/// NVIDIA GPUs, through the driver API and each device's primary context, which is the one that
/// the runtime API uses. Needs `cuda.h` to build, and a driver for CUDA 12.0 or later to run.
struct Cuda {
  static constexpr const char* name = "cuda";
  static constexpr bool needs_equal_chunks = false;
  static constexpr bool tracks_streams = true;
  static constexpr bool may_hoard_reserved = false;

  using Handle = CUmemGenericAllocationHandle;
  using Stream = CUstream;  ///< The same type as `cudaStream_t`.
  using Event = CUevent;
  using DeepSleep = detail::CudaDeepSleep;

  struct Context {
    CUdevice device = 0;
    CUcontext context = nullptr;
  };

  /// Makes a context current, and the thread's capture mode relaxed: in any other mode an event
  /// query or a host registration breaks whatever global capture is in progress.
  class Scope {
   public:
    explicit Scope(const Context& wanted) {
      CUcontext current = nullptr;
      api_.check(api_.current_context(&current), "cuCtxGetCurrent");
      pushed_ = current != wanted.context;
      if (pushed_) api_.check(api_.push_context(wanted.context), "cuCtxPushCurrent");
      api_.exchange_capture_mode(&mode_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      api_.exchange_capture_mode(&mode_);
      if (pushed_) api_.pop_context(nullptr);
    }

   private:
    const DeepSleep::Awake awake_;
    const detail::CudaDriver& api_ = api();
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
    bool pushed_ = false;
  };

  static int device_count() {
    const Awake awake;
    int count = 0;
    api().check(api().device_count(&count), "cuDeviceGetCount");
    return count;
  }

  /// The ordinal of this thread's device; 0 if it has not chosen one.
  static int current_device() {
    const Awake awake;
    CUcontext context = nullptr;
    api().check(api().current_context(&context), "cuCtxGetCurrent");
    CUdevice device = 0;
    if (context != nullptr) api().check(api().current_device(&device), "cuCtxGetDevice");
    return device;
  }

  /// The primary context is kept until exit, as the runtime API keeps it.
  static Context open(int ordinal) {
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

  static std::size_t granularity(const Context& c) {
    const Awake awake;
    const CUmemAllocationProp properties = describe(c, {});
    std::size_t size = 0;
    api().check(api().granularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                "cuMemGetAllocationGranularity");
    return size;
  }

  /// Fabric handles are never offered: devices advertise them and then refuse to create one.
  static Capabilities capabilities(const Context& c) {
    const Awake awake;
    std::array<char, 32> bus{};
    api().bus_id(bus.data(), static_cast<int>(bus.size() - 1), c.device);
    return {.shareable = has(c, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
            .rdma = has(c, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            .numa_node = detail::numa_node_of(bus.data())};
  }

  static MemoryInfo memory_info(const Context& c) {
    MemoryInfo info;
    call(c, "cuMemGetInfo", api().memory_info, &info.free, &info.total);
    return info;
  }

  static bool can_access(const Context& c, const Context& owner) {
    const Awake awake;
    int can = 0;
    return api().can_access_peer(&can, c.device, owner.device) == CUDA_SUCCESS && can != 0;
  }

  static void synchronize_device(const Context& c) {
    call(c, "cuCtxSynchronize", api().synchronize_context);
  }

  static Handle create(const Context& c, std::size_t size, MemoryProperties wanted) {
    const Awake awake;
    const CUmemAllocationProp properties = describe(c, wanted);
    Handle handle = 0;
    const CUresult result = api().create(&handle, size, &properties, 0);
    api().check(result, "cuMemCreate", size, Resource::device,
                result == CUDA_ERROR_OUT_OF_MEMORY ? memory_info(c).free : 0);
    return handle;
  }

  static void release(const Context& /*unused*/, Handle handle) {
    const Awake awake;
    DeepSleep::note_release(handle);  // First, since the driver may use the value again at once.
    api().check(api().release(handle), "cuMemRelease");
  }

  static int export_handle(const Context& c, Handle handle) {
    int fd = -1;
    call(c, "cuMemExportToShareableHandle", api().export_handle, &fd, handle,
         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ULL);
    return fd;
  }

  static Handle import_handle(const Context& c, int fd, std::size_t /*size*/) {
    const Awake awake;
    Handle handle = 0;
    call(c, "cuMemImportFromShareableHandle", api().import_handle, &handle,
         reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)),
         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    try {
      DeepSleep::note_import(handle);
    } catch (...) {
      api().release(handle);
      throw;
    }
    return handle;
  }

  static std::byte* reserve(const Context& /*unused*/, std::size_t size, std::byte* hint) {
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

  static void unreserve(const Context& /*unused*/, std::byte* address, std::size_t size) {
    const Awake awake;
    api().check(api().unreserve(detail::address_of(address), size), "cuMemAddressFree", size);
  }

  static void map(const Context& /*unused*/, std::byte* address, std::size_t size, Handle handle) {
    const Awake awake;
    api().check(api().map(detail::address_of(address), size, 0, handle, 0), "cuMemMap", size);
  }

  static void set_access(const Context& /*unused*/, std::byte* address, std::size_t size,
                         const Context& user, Access access) {
    const Awake awake;
    CUmemAccessDesc rights{};
    rights.location = location_of(user);
    rights.flags = access == Access::read_write ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                   : access == Access::read     ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    api().check(api().set_access(detail::address_of(address), size, &rights, 1), "cuMemSetAccess",
                size);
  }

  static void unmap(const Context& /*unused*/, std::byte* address, std::size_t size) {
    const Awake awake;
    api().check(api().unmap(detail::address_of(address), size), "cuMemUnmap", size);
  }

  static std::byte* register_host(const Context& c, std::byte* data, std::size_t size) {
    const Scope scope{c};
    api().check(
        api().register_host(data, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
        "cuMemHostRegister", size, Resource::host);
    CUdeviceptr view = 0;
    const CUresult result = api().device_pointer(&view, data, 0);
    if (result != CUDA_SUCCESS) api().unregister_host(data);
    api().check(result, "cuMemHostGetDevicePointer", size);
    return reinterpret_cast<std::byte*>(view);
  }

  static void unregister_host(const Context& c, std::byte* data) {
    call(c, "cuMemHostUnregister", api().unregister_host, data);
  }

  /// Making streams until driver 580 had no memory left ended in a corrupt heap, so it stops short.
  static Stream create_stream(const Context& c) {
    constexpr std::size_t needed = 8_MiB;
    if (const std::size_t free = memory_info(c).free; free < needed) {
      throw OutOfMemory(Resource::device, "cuStreamCreate", needed, free, CUDA_ERROR_OUT_OF_MEMORY);
    }
    Stream stream = nullptr;
    call(c, "cuStreamCreate", api().create_stream, &stream, CU_STREAM_NON_BLOCKING);
    return stream;
  }

  static void destroy_stream(const Context& c, Stream stream) {
    call(c, "cuStreamDestroy", api().destroy_stream, stream);
  }

  static void synchronize_stream(const Context& c, Stream stream) {
    call(c, "cuStreamSynchronize", api().synchronize_stream, stream);
  }

  // Inlined, because GCC returns the optional through memory in a way that stalls the CPU.
  [[gnu::always_inline]] static std::optional<std::uint64_t> identify(const Context& c,
                                                                      Stream stream) {
    const Awake awake;
    // In this order: asking a capturing stream for its id cancels the capture.
    const detail::CudaDriver& driver = api();
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = on_stream(c, stream, driver.is_capturing, stream, &status);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return std::nullopt;
    driver.check(result, "cuStreamIsCapturing");
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
    unsigned long long id = 0;
    driver.check(on_stream(c, stream, driver.stream_id, stream, &id), "cuStreamGetId");
    return id;
  }

  static void copy(const Context& c, void* to, const void* from, std::size_t size, Stream stream) {
    const Scope scope{c};
    api().check(api().copy(detail::address_of(to), detail::address_of(from), size, stream),
                "cuMemcpyAsync", size);
  }

  static void fill(const Context& c, void* to, std::byte value, std::size_t size, Stream stream) {
    const Scope scope{c};
    api().check(api().fill(detail::address_of(to), static_cast<unsigned char>(value), size, stream),
                "cuMemsetD8Async", size);
  }

  static Event create_event(const Context& c) {
    Event event = nullptr;
    call(c, "cuEventCreate", api().create_event, &event, CU_EVENT_DISABLE_TIMING);
    return event;
  }

  static void destroy_event(const Context& c, Event event) {
    call(c, "cuEventDestroy", api().destroy_event, event);
  }

  static void record(const Context& c, Event event, Stream stream) {
    const Awake awake;
    api().check(on_stream(c, stream, api().record, event, stream), "cuEventRecord");
  }

  static bool is_complete(const Context& c, Event event) {
    const Scope scope{c};
    const CUresult result = api().query_event(event);
    if (result != CUDA_ERROR_NOT_READY) api().check(result, "cuEventQuery");
    return result == CUDA_SUCCESS;
  }

  static void synchronize_event(const Context& c, Event event) {
    call(c, "cuEventSynchronize", api().synchronize_event, event);
  }

  static void wait(const Context& c, Stream stream, Event event) {
    call(c, "cuStreamWaitEvent", api().wait, stream, event, 0U);
  }

 private:
  using Awake = DeepSleep::Awake;  // Each `Scope` has one too.

  static const detail::CudaDriver& api() { return detail::CudaDriver::get(); }

  /// With no hint, the driver hands out addresses of only 34 bits. In a kernel's parameters those
  /// cannot be told from two small integers, so nobody could find out which memory a graph uses.
  /// With a hint just below the driver's own code it chooses high ones, even if that one is taken.
  static CUdeviceptr high_hint(std::size_t size) {
    const std::size_t below = detail::excess(reinterpret_cast<std::size_t>(api().reserve), size);
    return detail::round_down(below, 2_MiB);
  }

  template <class Function, class... Args>
  static void call(const Context& c, const char* what, Function function, Args... args) {
    api().check(in_scope(c, function, args...), what);
  }

  /// For the calls behind every stream-ordered allocation. A stream that was created carries its
  /// context, so they can mostly do without a `Scope`, which would make them a quarter slower.
  template <class Function, class... Args>
  static CUresult on_stream(const Context& c, Stream stream, Function function, Args... args) {
    if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
      const CUresult result = function(args...);
      if (result != CUDA_ERROR_INVALID_CONTEXT) return result;
    }
    return in_scope(c, function, args...);
  }

  template <class Function, class... Args>
  [[gnu::noinline]] static CUresult in_scope(const Context& c, Function function, Args... args) {
    const Scope scope{c};
    return function(args...);
  }

  /// A query that fails means no.
  static bool has(const Context& c, CUdevice_attribute attribute) {
    int value = 0;
    return api().attribute(&value, attribute, c.device) == CUDA_SUCCESS && value != 0;
  }

  static CUmemLocation location_of(const Context& c) {
    CUmemLocation location{};
    location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    location.id = c.device;
    return location;
  }

  static CUmemAllocationProp describe(const Context& c, MemoryProperties wanted) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location_of(c);
    properties.requestedHandleTypes =
        wanted.shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE;
    properties.allocFlags.gpuDirectRDMACapable = wanted.rdma ? 1 : 0;
    return properties;
  }
};

static_assert(Backend<Cuda>);

}  // namespace vmm
