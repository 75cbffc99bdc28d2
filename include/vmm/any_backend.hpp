#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "vmm/detail/driver/driver.hpp"
#include "vmm/detail/driver/driver_for.hpp"
#include "vmm/detail/driver/pinning_call.hpp"
#include "vmm/device.hpp"
#include "vmm/event.hpp"
#include "vmm/stream.hpp"

namespace vmm {

/// A backend that is chosen at run time. Open a device of a real backend and pass it to
/// `erase_backend`; all that is made from the result has one type, whichever backend is behind it.
/// A stream is that backend's own, as a `void*`. `DeepSleep` needs the real backend.
///
/// The library uses it too, so that regions, the allocator and the arena are compiled once.
struct AnyBackend {
  using Context = std::shared_ptr<const detail::Driver>;
  using Handle = detail::MemoryHandle;
  using Stream = detail::StreamHandle;
  using Event = detail::EventHandle;

  class Scope {
   public:
    explicit Scope(const Context& c) : scope_(c->make_scope()) {}

   private:
    std::shared_ptr<void> scope_;
  };

  // `Backend` asks for these. The real traits are known only at run time: see `traits_of`.
  static constexpr const char* name = "any";
  static constexpr bool needs_equal_chunks = false;
  static constexpr bool tracks_streams = false;
  static constexpr bool may_hoard_reserved = false;

  // It asks for these too. They have no definition, since the original device has done their work.
  static int device_count();
  static Context open(int ordinal);
  static std::size_t granularity(const Context& c);
  static Capabilities capabilities(const Context& c);

  static MemoryInfo memory_info(const Context& c) { return c->memory_info(); }
  static bool can_access(const Context& c, const Context& owner) {
    return c->traits().name == owner->traits().name && c->can_access(*owner);
  }
  static void synchronize_device(const Context& c) { c->synchronize_device(); }

  static Handle create(const Context& c, std::size_t size, MemoryProperties wanted) {
    return c->create(size, wanted);
  }
  static void release(const Context& c, const Handle& memory) { c->release(memory); }
  static int export_handle(const Context& c, const Handle& memory) {
    return c->export_handle(memory);
  }
  static Handle import_handle(const Context& c, int fd, std::size_t size) {
    return c->import_handle(fd, size);
  }

  static std::byte* reserve(const Context& c, std::size_t size, std::byte* hint) {
    return c->reserve(size, hint);
  }
  static void unreserve(const Context& c, std::byte* address, std::size_t size) {
    c->unreserve(address, size);
  }
  static void map(const Context& c, std::byte* address, std::size_t size, const Handle& memory) {
    c->map(address, size, memory);
  }
  static void set_access(const Context& c, std::byte* address, std::size_t size,
                         const Context& user, Access access) {
    c->set_access(address, size, *user, access);
  }
  static void unmap(const Context& c, std::byte* address, std::size_t size) {
    c->unmap(address, size);
  }

  static std::byte* register_host(const Context& c, std::byte* data, std::size_t size) {
    const detail::PinningCall call;
    return c->register_host(data, size);
  }
  static void unregister_host(const Context& c, std::byte* data) {
    const detail::PinningCall call;
    c->unregister_host(data);
  }

  static Stream create_stream(const Context& c) { return c->create_stream(); }
  static void destroy_stream(const Context& c, Stream stream) { c->destroy_stream(stream); }
  static void synchronize_stream(const Context& c, Stream stream) { c->synchronize_stream(stream); }
  [[gnu::always_inline]] static std::optional<std::uint64_t> identify(const Context& c,
                                                                      Stream stream) {
    std::uint64_t id = 0;
    if (!c->identify(stream, id)) return std::nullopt;
    return id;
  }
  static void copy(const Context& c, void* to, const void* from, std::size_t size, Stream stream) {
    c->copy(to, from, size, stream);
  }
  static void fill(const Context& c, void* to, std::byte value, std::size_t size, Stream stream) {
    c->fill(to, value, size, stream);
  }

  static Event create_event(const Context& c) { return c->create_event(); }
  static void destroy_event(const Context& c, Event event) { c->destroy_event(event); }
  static void record(const Context& c, Event event, Stream stream) { c->record(event, stream); }
  static bool is_complete(const Context& c, Event event) { return c->is_complete(event); }
  static void synchronize_event(const Context& c, Event event) { c->synchronize_event(event); }
  static void wait(const Context& c, Stream stream, Event event) { c->wait(stream, event); }
};

static_assert(Backend<AnyBackend>);

namespace detail {

using AnyDevice = Device<AnyBackend>;
using AnyStream = Stream<AnyBackend>;
using AnyEvent = Event<AnyBackend>;

struct DeviceEraser {
  template <Backend B>
  static AnyDevice erase(const Device<B>& device) {
    return make(device.state_, make_driver<B>(device.state_->context));
  }

 private:
  static AnyDevice make(const std::shared_ptr<const DeviceState>& original,
                        std::shared_ptr<const Driver> driver);
};

/// Throws in a forked child and at exit, where a lock may be held by a thread that is gone.
inline void check_usable(const AnyDevice& device) { static_cast<void>(device.context()); }

inline CaptureQueue& captures_of(const AnyDevice& device) {
  check_usable(device);
  return queue_of(device.captures());
}

inline const BackendTraits& traits_of(const AnyDevice& device) {
  return device.context()->traits();
}

}  // namespace detail

/// The same device, with the same error handler and capture gate.
template <Backend B>
[[nodiscard]] Device<AnyBackend> erase_backend(const Device<B>& device) {
  return detail::DeviceEraser::erase(device);
}
[[nodiscard]] inline Device<AnyBackend> erase_backend(const Device<AnyBackend>& device) {
  return device;
}

}  // namespace vmm

#ifndef VMM_COMPILED
#include "vmm/detail/driver/any_backend-inl.hpp"
#endif
