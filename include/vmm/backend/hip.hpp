#pragma once

#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/make_driver.hpp"
#include "vmm/error.hpp"

namespace vmm {

/// AMD GPUs, with ROCm 6.4 or later. Versions are told apart at run time, because the library that
/// is loaded need not match the headers.
struct Hip {
  static constexpr const char* name = "hip";
  /// 7.2 refuses access to a mapping whose neighbours have other sizes.
  static constexpr bool needs_equal_chunks = true;
  /// Streams have no ids, and 6.4 reads a destroyed stream when one of its events is queried.
  static constexpr bool tracks_streams = false;
  /// 7.2 does.
  static constexpr bool may_hoard_reserved = true;

  using Handle = hipMemGenericAllocationHandle_t;
  using Stream = hipStream_t;
  using Event = hipEvent_t;

  struct Context {
    int device = 0;
    int version = 0;  ///< Major * 100 + minor.
  };

  /// Makes a device current, since from 7.2 memory is created there whatever the properties say.
  /// Relaxes the capture mode, and on leaving clears any error that the caller did not have.
  class Scope {
   public:
    explicit Scope(const Context& wanted) {
      check(hipGetDevice(&previous_), "hipGetDevice");
      check(hipSetDevice(wanted.device), "hipSetDevice");
      static_cast<void>(hipThreadExchangeStreamCaptureMode(&mode_));
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      static_cast<void>(hipThreadExchangeStreamCaptureMode(&mode_));
      static_cast<void>(hipSetDevice(previous_));
      if (was_clear_) static_cast<void>(hipGetLastError());
    }

   private:
    bool was_clear_ = hipPeekAtLastError() == hipSuccess;
    int previous_ = 0;
    hipStreamCaptureMode mode_ = hipStreamCaptureModeRelaxed;
  };

  static int device_count();

  /// The ordinal of this thread's device.
  static int current_device();
  static Context open(int ordinal);

  /// At least 2 MiB: up to 7.2 the runtime recommends 4 KiB, and each handle has a price.
  static std::size_t granularity(const Context& c);

  /// The runtime never reads the RDMA flag, so none is offered.
  static Capabilities capabilities(const Context& c);
  static MemoryInfo memory_info(const Context& c);
  static bool can_access(const Context& c, const Context& owner);
  static void synchronize_device(const Context& c);

  static Handle create(const Context& c, std::size_t size, MemoryProperties wanted);
  static void release(const Context& c, Handle handle);
  static int export_handle(const Context& c, Handle handle);
  static Handle import_handle(const Context& c, int fd, std::size_t size);

  /// The runtime drops any alignment asked for; its own is 2 MiB, which is enough.
  static std::byte* reserve(const Context& c, std::size_t size, std::byte* hint);
  static void unreserve(const Context& c, std::byte* address, std::size_t size);
  static void map(const Context& c, std::byte* address, std::size_t size, Handle handle);
  static void set_access(const Context& c, std::byte* address, std::size_t size,
                         const Context& user, Access access);
  static void unmap(const Context& c, std::byte* address, std::size_t size);

  static std::byte* register_host(const Context& c, std::byte* data, std::size_t size);
  static void unregister_host(const Context& c, std::byte* data);

  static Stream create_stream(const Context& c);
  static void destroy_stream(const Context& c, Stream stream);
  static void synchronize_stream(const Context& c, Stream stream);
  static std::optional<std::uint64_t> identify(const Context& c, Stream stream);
  static void copy(const Context& c, void* to, const void* from, std::size_t size, Stream stream);
  static void fill(const Context& c, void* to, std::byte value, std::size_t size, Stream stream);

  static Event create_event(const Context& c);
  static void destroy_event(const Context& c, Event event);
  static void record(const Context& c, Event event, Stream stream);
  static bool is_complete(const Context& c, Event event);
  static void synchronize_event(const Context& c, Event event);
  static void wait(const Context& c, Stream stream, Event event);

 private:
  static void check(hipError_t result, const char* what, std::size_t bytes = 0,
                    Resource memory = Resource::device);
  template <class Function, class... Args>
  static void call(const Context& c, const char* what, Function function, Args... args);
  static hipMemAllocationProp describe(const Context& c, MemoryProperties wanted);
};

static_assert(Backend<Hip>);

}  // namespace vmm

// <vmm/implementation.hpp> has this backend only if it is the default one.
#if !defined(VMM_COMPILED) || !defined(VMM_BACKEND_HIP)
#include "vmm/detail/backend/hip-inl.hpp"
#else
extern template std::shared_ptr<const vmm::detail::Driver> vmm::detail::make_driver<vmm::Hip>(
    const vmm::Hip::Context&);
#endif
