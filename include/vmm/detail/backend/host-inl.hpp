#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "vmm/backend/host.hpp"  // NOLINT(misc-header-include-cycle)
#include "vmm/detail/backend/host_memory.hpp"
#include "vmm/detail/backend/host_queue.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"
#include "vmm/detail/os/shared_libraries.hpp"
#include "vmm/detail/os/system_memory.hpp"

namespace vmm {

/// What a GPU's driver would hold. It is never destroyed, so it outlives every owner.
struct Host::Driver {
  detail::Process::Generation generation = detail::Process::generation();
  detail::HostMemory memory;
  detail::HostQueues queues;
  detail::HostEvents events;
  std::atomic<std::size_t> offloaded_bytes{0};
};

VMM_INLINE void Host::launch(Stream stream, std::function<void()> kernel) {
  queue(stream).push(std::move(kernel));
}

VMM_INLINE void Host::begin_capture(Stream stream) { queue(stream).begin_capture(); }

VMM_INLINE Host::Graph Host::end_capture(Stream stream) {
  return [tasks = queue(stream).end_capture()] {
    for (const auto& task : tasks) task();
  };
}

VMM_INLINE int Host::device_count() { return 1; }

VMM_INLINE int Host::current_device() { return 0; }

VMM_INLINE Host::Context Host::open(int /*ordinal*/) {
  static_cast<void>(driver());
  return {};
}

VMM_INLINE std::size_t Host::granularity(Context /*unused*/) {
  return detail::HostMemory::granularity;
}

VMM_INLINE Capabilities Host::capabilities(Context /*unused*/) {
  return {.shareable = true, .offloading = true};
}

VMM_INLINE MemoryInfo Host::memory_info(Context /*unused*/) {
  const auto pages = static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES));
  const std::size_t total = pages * detail::system_page_size();
  const std::size_t free = detail::available_host_memory() + driver().offloaded_bytes;
  return {.free = std::min(free, total), .total = total};
}

VMM_INLINE bool Host::can_access(Context /*unused*/, Context /*owner*/) { return true; }

VMM_INLINE void Host::synchronize_device(Context /*unused*/) { driver().queues.synchronize(); }

VMM_INLINE Host::Handle Host::create(Context /*unused*/, std::size_t size,
                                     MemoryProperties properties) {
  Handle handle = driver().memory.create(size, properties);
  handle.is_offloaded = properties.location == Location::host;
  if (handle.is_offloaded) driver().offloaded_bytes += size;
  return handle;
}

VMM_INLINE void Host::release(Context /*unused*/, Handle handle) {
  driver().memory.release(handle);
  if (handle.is_offloaded) driver().offloaded_bytes -= static_cast<std::size_t>(handle.size);
}

VMM_INLINE int Host::export_handle(Context /*unused*/, Handle handle) {
  return detail::HostMemory::duplicate(handle.fd);
}

VMM_INLINE Host::Handle Host::import_handle(Context /*unused*/, int fd, std::size_t size) {
  return detail::HostMemory::adopt(fd, size);
}

VMM_INLINE std::byte* Host::reserve(Context /*unused*/, std::size_t size, std::byte* hint) {
  return driver().memory.reserve(size, hint);
}

VMM_INLINE void Host::unreserve(Context /*unused*/, std::byte* address, std::size_t size) {
  driver().memory.unreserve(address, size);
}

VMM_INLINE void Host::map(Context /*unused*/, std::byte* address, std::size_t size, Handle handle) {
  driver().memory.map(address, size, handle);
}

VMM_INLINE void Host::set_access(Context /*unused*/, std::byte* address, std::size_t size,
                                 Context /*user*/, Access access) {
  driver().memory.set_access(address, size, access);
}

VMM_INLINE void Host::allow_host_reads(Context /*unused*/, std::byte* address, std::size_t size) {
  driver().memory.set_access(address, size, Access::read);
}

VMM_INLINE void Host::unmap(Context /*unused*/, std::byte* address, std::size_t size) {
  driver().memory.unmap(address, size);
}

VMM_INLINE std::byte* Host::register_host(Context /*unused*/, std::byte* data,
                                          std::size_t /*size*/) {
  return data;
}

VMM_INLINE void Host::unregister_host(Context /*unused*/, std::byte* /*data*/) {}

VMM_INLINE Host::Stream Host::create_stream(Context /*unused*/) {
  return &driver().queues.create();
}

VMM_INLINE void Host::destroy_stream(Context /*unused*/, Stream stream) { stream->close(); }

VMM_INLINE void Host::synchronize_stream(Context /*unused*/, Stream stream) {
  queue(stream).wait_for(queue(stream).position());
}

VMM_INLINE std::optional<std::uint64_t> Host::identify(Context /*unused*/, Stream stream) {
  return queue(stream).id_unless_capturing();
}

VMM_INLINE void Host::copy(Context /*unused*/, void* to, const void* from, std::size_t size,
                           Stream stream) {
  driver().memory.check_access(from, size, Access::read);
  driver().memory.check_access(to, size, Access::read_write);
  launch(stream, [=] { std::memmove(to, from, size); });
}

VMM_INLINE void Host::fill(Context /*unused*/, void* to, std::byte value, std::size_t size,
                           Stream stream) {
  driver().memory.check_access(to, size, Access::read_write);
  launch(stream, [=] { std::memset(to, static_cast<int>(value), size); });
}

VMM_INLINE Host::Event Host::create_event(Context /*unused*/) { return &driver().events.create(); }

VMM_INLINE void Host::destroy_event(Context /*unused*/, Event event) {
  driver().events.destroy(*event);
}

VMM_INLINE void Host::record(Context /*unused*/, Event event, Stream stream) {
  event->record(queue(stream));
}

VMM_INLINE bool Host::is_complete(Context /*unused*/, Event event) {
  return event->point().is_reached();
}

VMM_INLINE void Host::synchronize_event(Context /*unused*/, Event event) { event->point().wait(); }

VMM_INLINE void Host::wait(Context /*unused*/, Stream stream, Event event) {
  event->block(queue(stream));
}

/// Libraries share a driver only if they agree on its layout. Raise the number when that changes.
inline std::string Host::driver_name() {
  return "vmm-host-2-" + std::to_string(sizeof(Driver)) + "-" +
         std::to_string(sizeof(detail::HostQueue));
}

inline std::atomic<void*>& Host::current_driver() {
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
inline Host::Driver& Host::driver() {
  std::atomic<void*>& current = current_driver();
  void* known = current;
  if (known == nullptr || !detail::Process::is(static_cast<Driver*>(known)->generation)) {
    auto fresh = std::make_unique<Driver>();
    if (current.compare_exchange_strong(known, fresh.get())) return *fresh.release();
  }
  return *static_cast<Driver*>(known);
}

inline detail::HostQueue& Host::queue(Stream stream) { return driver().queues.resolve(stream); }

}  // namespace vmm
