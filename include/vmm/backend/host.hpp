#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/host_handle.hpp"
#include "vmm/detail/backend/make_driver.hpp"

namespace vmm {

namespace detail {
class HostEvent;
class HostQueue;
}  // namespace detail

/// The machine's own memory as one device, on any Linux. Aliases, faults and returned memory are
/// real, and streams are threads, so ordering bugs show without a GPU. All the shared libraries
/// of a process share the device, and one that has used it stays loaded.
struct Host {
  static constexpr const char* name = "host";
  static constexpr bool needs_equal_chunks = false;
  static constexpr bool tracks_streams = true;
  static constexpr bool may_hoard_reserved = false;

  using Handle = detail::HostHandle;
  using Stream = detail::HostQueue*;  ///< Null is the default stream.
  using Event = detail::HostEvent*;
  /// Captured work. To replay it, `launch` it.
  using Graph = std::function<void()>;

  struct Context {};
  struct Scope {
    explicit Scope(const Context& /*unused*/) {}
  };

  /// Queues `kernel` on `stream`. If it throws, the stream has faulted.
  static void launch(Stream stream, std::function<void()> kernel);

  /// Until `end_capture`, work given to `stream` is recorded instead of run. So is that of a
  /// stream that waits for an event which was recorded meanwhile.
  static void begin_capture(Stream stream);

  static Graph end_capture(Stream stream);

  static int device_count();
  static int current_device();
  static Context open(int ordinal);
  static std::size_t granularity(Context c);
  static Capabilities capabilities(Context c);
  /// This process's memory at `Location::host` counts as free, as it would beside a GPU.
  static MemoryInfo memory_info(Context c);
  static bool can_access(Context c, Context owner);
  static void synchronize_device(Context c);

  static Handle create(Context c, std::size_t size, MemoryProperties properties);
  static void release(Context c, Handle handle);
  static int export_handle(Context c, Handle handle);
  static Handle import_handle(Context c, int fd, std::size_t size);

  static std::byte* reserve(Context c, std::size_t size, std::byte* hint);
  static void unreserve(Context c, std::byte* address, std::size_t size);
  static void map(Context c, std::byte* address, std::size_t size, Handle handle);
  static void set_access(Context c, std::byte* address, std::size_t size, Context user,
                         Access access);
  static void allow_host_reads(Context c, std::byte* address, std::size_t size);
  static void unmap(Context c, std::byte* address, std::size_t size);

  /// Streams reach all of the process's memory as it is.
  static std::byte* register_host(Context c, std::byte* data, std::size_t size);
  static void unregister_host(Context c, std::byte* data);

  static Stream create_stream(Context c);
  static void destroy_stream(Context c, Stream stream);
  static void synchronize_stream(Context c, Stream stream);
  static std::optional<std::uint64_t> identify(Context c, Stream stream);
  static void copy(Context c, void* to, const void* from, std::size_t size, Stream stream);
  static void fill(Context c, void* to, std::byte value, std::size_t size, Stream stream);

  static Event create_event(Context c);
  static void destroy_event(Context c, Event event);
  static void record(Context c, Event event, Stream stream);
  static bool is_complete(Context c, Event event);
  static void synchronize_event(Context c, Event event);
  static void wait(Context c, Stream stream, Event event);

 private:
  struct Driver;

  static std::string driver_name();

  // These three are hidden so that each shared library runs its own copy, and so is kept loaded:
  // the driver's threads and objects may have its code in them.
  [[gnu::visibility("hidden")]] static std::atomic<void*>& current_driver();
  [[gnu::visibility("hidden")]] static Driver& driver();
  [[gnu::visibility("hidden")]] static detail::HostQueue& queue(Stream stream);
};

static_assert(Backend<Host>);

}  // namespace vmm

#ifndef VMM_COMPILED
#include "vmm/detail/backend/host-inl.hpp"
#else
extern template std::shared_ptr<const vmm::detail::Driver> vmm::detail::make_driver<vmm::Host>(
    const vmm::Host::Context&);
#endif
