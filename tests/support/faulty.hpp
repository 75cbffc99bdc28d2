#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "support/faults.hpp"
#include "vmm/backend/backend.hpp"
#include "vmm/detail/base/arithmetic.hpp"

namespace vmm::test {

/// The backend `B`, under the control of the `Faults` that is alive. `LikeRocm` gives it all of
/// ROCm's traits, so that the code for them runs on any backend.
template <Backend B, bool LikeRocm = false>
struct Faulty {
  static constexpr const char* name = B::name;
  static constexpr bool needs_equal_chunks = LikeRocm || B::needs_equal_chunks;
  static constexpr bool tracks_streams = !LikeRocm && B::tracks_streams;
  static constexpr bool may_hoard_reserved = LikeRocm || B::may_hoard_reserved;

  using Real = B;
  using Stream = typename B::Stream;
  using Event = typename B::Event;

  struct Handle {
    typename B::Handle real = {};
    Faults::Key key = {};
  };

  struct Context {
    typename B::Context real = {};
    int ordinal = 0;
  };

  struct Scope : B::Scope {
    explicit Scope(const Context& c) : B::Scope(c.real) {}
  };

  static int device_count() { return B::device_count() != 0 ? machine().devices : 0; }
  static Context open(int ordinal) { return {B::open(0), ordinal}; }
  static std::size_t granularity(const Context& c) {
    return machine().granularity != 0 ? machine().granularity : B::granularity(c.real);
  }
  static Capabilities capabilities(const Context& c) {
    Capabilities offered = B::capabilities(c.real);
    offered.rdma = offered.rdma || machine().rdma;
    offered.offloading = offered.offloading && machine().offloading;
    return offered;
  }
  static bool can_access(const Context& /*user*/, const Context& /*owner*/) {
    return machine().peer_access;
  }
  static MemoryInfo memory_info(const Context& c) {
    faults().enter(Call::memory_info);
    return faults().capped(B::memory_info(c.real));
  }
  static void synchronize_device(const Context& c) {
    faults().enter(Call::synchronize_device);
    B::synchronize_device(c.real);
  }

  static Handle create(const Context& c, std::size_t size, MemoryProperties properties) {
    faults().enter(Call::create, size, properties.location);
    const Faults::Key key = faults().add_handle(size, properties);
    try {
      return {B::create(c.real, size, properties), key};
    } catch (...) {
      faults().remove(key);
      throw;
    }
  }
  static void release(const Context& c, Handle handle) {
    faults().destroy(Call::release, handle.key, [=] { B::release(c.real, handle.real); });
  }
  static int export_handle(const Context& c, Handle handle) {
    faults().enter(Call::export_handle);
    return B::export_handle(c.real, handle.real);
  }
  static Handle import_handle(const Context& c, int fd, std::size_t size) {
    faults().enter(Call::import_handle);
    return {B::import_handle(c.real, fd, size), faults().add_handle(size, {})};
  }

  static std::byte* reserve(const Context& c, std::size_t size, std::byte* hint) {
    faults().enter(Call::reserve, size);
    return added(Object::reservation, B::reserve(c.real, size, hint), size);
  }
  static void unreserve(const Context& c, std::byte* address, std::size_t size) {
    faults().destroy(Call::unreserve, {Object::reservation, detail::address_of(address)},
                     [=] { B::unreserve(c.real, address, size); });
  }
  static void map(const Context& c, std::byte* address, std::size_t size, Handle handle) {
    faults().enter(Call::map);
    B::map(c.real, address, size, handle.real);
    faults().add_mapping(detail::address_of(address), size, handle.key);
  }
  static void set_access(const Context& c, std::byte* address, std::size_t size,
                         const Context& user, Access access) {
    faults().enter(Call::set_access);
    if (user.ordinal == c.ordinal) B::set_access(c.real, address, size, user.real, access);
    faults().grant(detail::address_of(address), size, user.ordinal, access);
  }
  static void allow_host_reads(const Context& c, std::byte* address, std::size_t size)
    requires requires { B::allow_host_reads(c.real, address, size); }
  {
    faults().enter(Call::set_access);
    B::allow_host_reads(c.real, address, size);
  }
  static void unmap(const Context& c, std::byte* address, std::size_t size) {
    faults().destroy(Call::unmap, {Object::mapping, detail::address_of(address)},
                     [=] { B::unmap(c.real, address, size); });
  }

  static std::byte* register_host(const Context& c, std::byte* data, std::size_t size) {
    faults().enter(Call::register_host, size);
    std::byte* view = B::register_host(c.real, data, size);
    added(Object::registration, data, size);
    return view;
  }
  static void unregister_host(const Context& c, std::byte* data) {
    faults().destroy(Call::unregister_host, {Object::registration, detail::address_of(data)},
                     [=] { B::unregister_host(c.real, data); });
  }

  static Stream create_stream(const Context& c) {
    faults().enter(Call::create_stream);
    return added(Object::stream, B::create_stream(c.real));
  }
  static void destroy_stream(const Context& c, Stream stream) {
    faults().destroy(Call::destroy_stream, {Object::stream, detail::address_of(stream)},
                     [=] { B::destroy_stream(c.real, stream); });
  }
  static void synchronize_stream(const Context& c, Stream stream) {
    faults().enter(Call::synchronize_stream);
    B::synchronize_stream(c.real, stream);
  }
  /// With `LikeRocm`, each stream is taken for a recycled handle of the same one.
  static std::optional<std::uint64_t> identify(const Context& c, Stream stream) {
    faults().enter(Call::identify);
    const std::optional<std::uint64_t> id = B::identify(c.real, stream);
    return LikeRocm && id ? 1 : id;
  }
  static void copy(const Context& c, void* to, const void* from, std::size_t size, Stream stream) {
    faults().enter(Call::copy);
    B::copy(c.real, to, from, size, stream);
  }
  static void fill(const Context& c, void* to, std::byte value, std::size_t size, Stream stream) {
    faults().enter(Call::fill);
    B::fill(c.real, to, value, size, stream);
  }

  static Event create_event(const Context& c) {
    faults().enter(Call::create_event);
    return added(Object::event, B::create_event(c.real));
  }
  static void destroy_event(const Context& c, Event event) {
    faults().destroy(Call::destroy_event, {Object::event, detail::address_of(event)},
                     [=] { B::destroy_event(c.real, event); });
  }
  static void record(const Context& c, Event event, Stream stream) {
    faults().enter(Call::record);
    B::record(c.real, event, stream);
  }
  static bool is_complete(const Context& c, Event event) {
    faults().enter(Call::is_complete);
    return B::is_complete(c.real, event);
  }
  static void synchronize_event(const Context& c, Event event) {
    faults().enter(Call::synchronize_event);
    B::synchronize_event(c.real, event);
  }
  static void wait(const Context& c, Stream stream, Event event) {
    faults().enter(Call::wait);
    B::wait(c.real, stream, event);
  }

 private:
  static Faults& faults() { return Faults::current(); }
  static const Machine& machine() { return faults().machine_; }

  template <class T>
  static T* added(Object kind, T* object, std::size_t size = 0) {
    faults().add({kind, detail::address_of(object)}, size);
    return object;
  }
};

}  // namespace vmm::test
