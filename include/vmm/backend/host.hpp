#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/host_memory.hpp"
#include "vmm/detail/backend/host_queue.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"
#include "vmm/detail/os/shared_libraries.hpp"
#include "vmm/detail/os/system_memory.hpp"

namespace vmm {

/// The machine's own memory as one device, on any Linux. Aliases, faults and returned memory are
/// real, and streams are threads, so ordering bugs show without a GPU. All the shared libraries
/// of a process share the device, and one that has used it stays loaded.
struct Host {
  static constexpr const char* name = "host";
  static constexpr bool needs_equal_chunks = false;
  static constexpr bool tracks_streams = true;
  static constexpr bool may_hoard_reserved = false;

  using Handle = detail::HostMemory::Handle;
  using Stream = detail::HostQueue*;  ///< Null is the default stream.
  using Event = detail::HostEvent*;
  /// Captured work. To replay it, `launch` it.
  using Graph = std::function<void()>;

  struct Context {};
  struct Scope {
    explicit Scope(const Context& /*unused*/) {}
  };

  /// Queues `kernel` on `stream`. If it throws, the stream has faulted.
  static void launch(Stream stream, std::function<void()> kernel) {
    queue(stream).push(std::move(kernel));
  }

  /// Until `end_capture`, work given to `stream` is recorded instead of run.
  static void begin_capture(Stream stream) { queue(stream).begin_capture(); }

  static Graph end_capture(Stream stream) {
    return [tasks = queue(stream).end_capture()] {
      for (const auto& task : tasks) task();
    };
  }

  static int device_count() { return 1; }
  static int current_device() { return 0; }
  static Context open(int /*ordinal*/) {
    static_cast<void>(driver());
    return {};
  }
  static std::size_t granularity(Context /*unused*/) { return detail::HostMemory::granularity; }
  static Capabilities capabilities(Context /*unused*/) { return {.shareable = true}; }
  static MemoryInfo memory_info(Context /*unused*/) {
    const auto pages = static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES));
    return {.free = detail::available_host_memory(), .total = pages * detail::system_page_size()};
  }
  static bool can_access(Context /*unused*/, Context /*owner*/) { return true; }
  static void synchronize_device(Context /*unused*/) { driver().queues.synchronize(); }

  static Handle create(Context /*unused*/, std::size_t size, MemoryProperties properties) {
    return driver().memory.create(size, properties);
  }
  static void release(Context /*unused*/, Handle handle) { driver().memory.release(handle); }
  static int export_handle(Context /*unused*/, Handle handle) {
    return detail::HostMemory::duplicate(handle.fd);
  }
  static Handle import_handle(Context /*unused*/, int fd, std::size_t size) {
    return detail::HostMemory::adopt(fd, size);
  }

  static std::byte* reserve(Context /*unused*/, std::size_t size, std::byte* hint) {
    return driver().memory.reserve(size, hint);
  }
  static void unreserve(Context /*unused*/, std::byte* address, std::size_t size) {
    driver().memory.unreserve(address, size);
  }
  static void map(Context /*unused*/, std::byte* address, std::size_t size, Handle handle) {
    driver().memory.map(address, size, handle);
  }
  static void set_access(Context /*unused*/, std::byte* address, std::size_t size, Context /*user*/,
                         Access access) {
    driver().memory.set_access(address, size, access);
  }
  static void unmap(Context /*unused*/, std::byte* address, std::size_t size) {
    driver().memory.unmap(address, size);
  }

  /// Streams reach all of the process's memory as it is.
  static std::byte* register_host(Context /*unused*/, std::byte* data, std::size_t /*size*/) {
    return data;
  }
  static void unregister_host(Context /*unused*/, std::byte* /*data*/) {}

  static Stream create_stream(Context /*unused*/) { return &driver().queues.create(); }
  static void destroy_stream(Context /*unused*/, Stream stream) { stream->close(); }
  static void synchronize_stream(Context /*unused*/, Stream stream) {
    queue(stream).wait_for(queue(stream).position());
  }
  static std::optional<std::uint64_t> identify(Context /*unused*/, Stream stream) {
    return queue(stream).id_unless_capturing();
  }
  static void copy(Context /*unused*/, void* to, const void* from, std::size_t size,
                   Stream stream) {
    driver().memory.check_access(from, size, Access::read);
    driver().memory.check_access(to, size, Access::read_write);
    launch(stream, [=] { std::memmove(to, from, size); });
  }
  static void fill(Context /*unused*/, void* to, std::byte value, std::size_t size, Stream stream) {
    driver().memory.check_access(to, size, Access::read_write);
    launch(stream, [=] { std::memset(to, static_cast<int>(value), size); });
  }

  static Event create_event(Context /*unused*/) { return &driver().events.create(); }
  static void destroy_event(Context /*unused*/, Event event) { driver().events.destroy(*event); }
  static void record(Context /*unused*/, Event event, Stream stream) {
    event->record(queue(stream));
  }
  static bool is_complete(Context /*unused*/, Event event) { return event->point().is_reached(); }
  static void synchronize_event(Context /*unused*/, Event event) { event->point().wait(); }
  static void wait(Context /*unused*/, Stream stream, Event event) {
    launch(stream, [point = event->point()] { point.wait(); });
  }

 private:
  /// What a GPU's driver would hold. It is never destroyed, so it outlives every owner.
  struct Driver {
    detail::Process::Generation generation = detail::Process::generation();
    detail::HostMemory memory;
    detail::HostQueues queues;
    detail::HostEvents events;
  };

  /// Libraries share a driver only if they agree on its layout. Raise the number when that changes.
  static std::string driver_name() {
    return "vmm-host-1-" + std::to_string(sizeof(Driver)) + "-" +
           std::to_string(sizeof(detail::HostQueue));
  }

  // These three are hidden so that each shared library runs its own copy, and so is kept loaded:
  // the driver's threads and objects may have its code in them.

  [[gnu::visibility("hidden")]] static std::atomic<void*>& current_driver() {
    static std::atomic<std::atomic<void*>*> found{nullptr};
    if (found == nullptr) {
      std::atomic<void*>& current = detail::process_wide_pointer(driver_name());
      detail::keep_loaded(&found);
      std::atomic<void*>* none = nullptr;
      if (found.compare_exchange_strong(none, &current)) detail::Process::watch_exit();
    }
    return *found;
  }

  /// A forked child gets a driver of its own.
  [[gnu::visibility("hidden")]] static Driver& driver() {
    std::atomic<void*>& current = current_driver();
    void* known = current;
    if (known == nullptr || !detail::Process::is(static_cast<Driver*>(known)->generation)) {
      auto fresh = std::make_unique<Driver>();
      if (current.compare_exchange_strong(known, fresh.get())) return *fresh.release();
    }
    return *static_cast<Driver*>(known);
  }

  [[gnu::visibility("hidden")]] static detail::HostQueue& queue(Stream stream) {
    return driver().queues.resolve(stream);
  }
};

static_assert(Backend<Host>);

}  // namespace vmm
