#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/make_driver.hpp"

namespace vmm {

namespace detail {
class CudaDriver;
}

/// NVIDIA GPUs, through the driver API and each device's primary context, which is the one that
/// the runtime API uses. Needs `cuda.h` to build, and a driver for CUDA 12.0 or later to run.
struct Cuda {
  static constexpr const char* name = "cuda";
  static constexpr bool needs_equal_chunks = false;
  static constexpr bool tracks_streams = true;
  static constexpr bool may_hoard_reserved = false;
  /// The device memory that must be free for `create_stream`.
  static constexpr std::size_t stream_bytes = std::size_t{8} << 20U;

  using Handle = CUmemGenericAllocationHandle;
  using Stream = CUstream;  ///< The same type as `cudaStream_t`.
  using Event = CUevent;

  /// See `vmm::DeepSleep`.
  struct DeepSleep {
    static void begin();
    static void end();
    [[nodiscard]] static bool is_asleep() noexcept;
    [[nodiscard]] static std::size_t needed_bytes(int ordinal);
    [[nodiscard]] static std::size_t free_bytes(int ordinal);
  };

  struct Context {
    CUdevice device = 0;
    CUcontext context = nullptr;
  };

  /// Makes a context current, and the thread's capture mode relaxed: in any other mode an event
  /// query or a host registration breaks whatever global capture is in progress.
  class Scope {
   public:
    explicit Scope(const Context& wanted);

   private:
    std::shared_ptr<void> scope_;
  };

  static int device_count();

  /// The ordinal of this thread's device; 0 if it has not chosen one.
  static int current_device();

  /// The primary context is kept until exit, as the runtime API keeps it.
  static Context open(int ordinal);
  static std::size_t granularity(const Context& c);

  /// Fabric handles are never offered: devices advertise them and then refuse to create one.
  static Capabilities capabilities(const Context& c);
  static MemoryInfo memory_info(const Context& c);
  static bool can_access(const Context& c, const Context& owner);
  static void synchronize_device(const Context& c);

  static Handle create(const Context& c, std::size_t size, MemoryProperties wanted);
  static void release(const Context& c, Handle handle);
  static int export_handle(const Context& c, Handle handle);
  static Handle import_handle(const Context& c, int fd, std::size_t size);

  static std::byte* reserve(const Context& c, std::size_t size, std::byte* hint);
  static void unreserve(const Context& c, std::byte* address, std::size_t size);
  static void map(const Context& c, std::byte* address, std::size_t size, Handle handle);
  static void set_access(const Context& c, std::byte* address, std::size_t size,
                         const Context& user, Access access);
  static void allow_host_reads(const Context& c, std::byte* address, std::size_t size);
  static void unmap(const Context& c, std::byte* address, std::size_t size);

  static std::byte* register_host(const Context& c, std::byte* data, std::size_t size);
  static void unregister_host(const Context& c, std::byte* data);

  /// Throws `OutOfMemory` if less than `stream_bytes` are free.
  static Stream create_stream(const Context& c);
  static void destroy_stream(const Context& c, Stream stream);
  static void synchronize_stream(const Context& c, Stream stream);

  // Inlined, because GCC returns the optional through memory in a way that stalls the CPU.
  [[gnu::always_inline]] static std::optional<std::uint64_t> identify(const Context& c,
                                                                      Stream stream) {
    std::uint64_t id = 0;
    if (!find_id(c, stream, id)) return std::nullopt;
    return id;
  }

  static void copy(const Context& c, void* to, const void* from, std::size_t size, Stream stream);
  static void fill(const Context& c, void* to, std::byte value, std::size_t size, Stream stream);

  static Event create_event(const Context& c);
  static void destroy_event(const Context& c, Event event);
  static void record(const Context& c, Event event, Stream stream);
  static bool is_complete(const Context& c, Event event);
  static void synchronize_event(const Context& c, Event event);
  static void wait(const Context& c, Stream stream, Event event);

 private:
  struct Awake;
  class LocalScope;

  static bool find_id(const Context& c, Stream stream, std::uint64_t& id);
  static const detail::CudaDriver& api();
  static CUdeviceptr high_hint(std::size_t size);
  template <class Function, class... Args>
  static void call(const Context& c, const char* what, Function function, Args... args);
  template <class Function, class... Args>
  static CUresult on_stream(const Context& c, Stream stream, Function function, Args... args);
  template <class Function, class... Args>
  static CUresult in_scope(const Context& c, Function function, Args... args);
  static bool has(const Context& c, CUdevice_attribute attribute);
  static std::optional<int> query(const Context& c, int attribute);
  static bool can_offload(const Context& c);
  static CUmemLocation location_of(const Context& c);
  static CUmemLocation host_location_near(const Context& c);
  static Handle create_on_host(std::size_t size, CUmemAllocationProp properties);
  static Handle rule_out_deep_sleep(Handle handle, Location location);
  static CUmemAllocationProp describe(const Context& c, MemoryProperties wanted);
};

static_assert(Backend<Cuda>);

}  // namespace vmm

// <vmm/implementation.hpp> has this backend only if it is the default one.
#if !defined(VMM_COMPILED) || !defined(VMM_BACKEND_CUDA)
#include "vmm/detail/backend/cuda-inl.hpp"
#else
extern template std::shared_ptr<const vmm::detail::Driver> vmm::detail::make_driver<vmm::Cuda>(
    const vmm::Cuda::Context&);
#endif
