#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/make_driver.hpp"
#include "vmm/detail/driver/driver.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

template <Backend B>
StreamHandle stream_handle(typename B::Stream stream) noexcept {
  return std::bit_cast<StreamHandle>(stream);
}

/// The `Driver` that calls the backend `B`.
template <Backend B>
class DriverFor final : public Driver {
 public:
  explicit DriverFor(typename B::Context context)
      : Driver({B::name, B::needs_equal_chunks, B::tracks_streams, B::may_hoard_reserved,
                has_host_streams<B>}),
        context_(std::move(context)) {}

  std::shared_ptr<void> make_scope() const override {
    return std::make_shared<typename B::Scope>(context_);
  }
  MemoryInfo memory_info() const override { return B::memory_info(context_); }
  bool can_access(const Driver& owner) const override {
    return B::can_access(context_, context_of(owner));
  }
  void synchronize_device() const override { B::synchronize_device(context_); }

  MemoryHandle create(std::size_t size, MemoryProperties wanted) const override {
    auto memory = std::make_shared<typename B::Handle>();  // First, since it can fail.
    *memory = B::create(context_, size, wanted);
    return memory;
  }
  void release(const MemoryHandle& memory) const override {
    B::release(context_, as_handle(memory));
  }
  int export_handle(const MemoryHandle& memory) const override {
    return B::export_handle(context_, as_handle(memory));
  }
  MemoryHandle import_handle(int fd, std::size_t size) const override {
    auto memory = std::make_shared<typename B::Handle>();
    *memory = B::import_handle(context_, fd, size);
    return memory;
  }

  std::byte* reserve(std::size_t size, std::byte* hint) const override {
    return B::reserve(context_, size, hint);
  }
  void unreserve(std::byte* address, std::size_t size) const override {
    B::unreserve(context_, address, size);
  }
  void map(std::byte* address, std::size_t size, const MemoryHandle& memory) const override {
    B::map(context_, address, size, as_handle(memory));
  }
  void set_access(std::byte* address, std::size_t size, const Driver& user,
                  Access access) const override {
    B::set_access(context_, address, size, context_of(user), access);
  }
  void allow_host_reads([[maybe_unused]] std::byte* address,
                        [[maybe_unused]] std::size_t size) const override {
    if constexpr (requires { B::allow_host_reads(context_, address, size); }) {
      B::allow_host_reads(context_, address, size);
    } else {
      fail(Cause::unavailable, "this backend cannot let the CPU read offloaded memory");
    }
  }
  void unmap(std::byte* address, std::size_t size) const override {
    B::unmap(context_, address, size);
  }

  std::byte* register_host(std::byte* data, std::size_t size) const override {
    return B::register_host(context_, data, size);
  }
  void unregister_host(std::byte* data) const override { B::unregister_host(context_, data); }

  StreamHandle create_stream() const override {
    return stream_handle<B>(B::create_stream(context_));
  }
  void destroy_stream(StreamHandle stream) const override {
    B::destroy_stream(context_, as_stream(stream));
  }
  void synchronize_stream(StreamHandle stream) const override {
    B::synchronize_stream(context_, as_stream(stream));
  }
  bool identify(StreamHandle stream, std::uint64_t& id) const override {
    const std::optional<std::uint64_t> found = B::identify(context_, as_stream(stream));
    if (found) id = *found;
    return found.has_value();
  }
  // `Backend` asks only that these two take byte pointers.
  void copy(void* to, const void* from, std::size_t size, StreamHandle stream) const override {
    B::copy(context_, static_cast<std::byte*>(to), static_cast<std::byte*>(const_cast<void*>(from)),
            size, as_stream(stream));
  }
  void fill(void* to, std::byte value, std::size_t size, StreamHandle stream) const override {
    B::fill(context_, static_cast<std::byte*>(to), value, size, as_stream(stream));
  }

  EventHandle create_event() const override {
    if constexpr (event_is_pointer) {
      return std::bit_cast<EventHandle>(B::create_event(context_));
    } else {
      return new Event(B::create_event(context_));
    }
  }
  void destroy_event(EventHandle event) const override {
    const std::unique_ptr<Event> boxed{event_is_pointer ? nullptr : static_cast<Event*>(event)};
    B::destroy_event(context_, as_event(event));
  }
  void record(EventHandle event, StreamHandle stream) const override {
    B::record(context_, as_event(event), as_stream(stream));
  }
  bool is_complete(EventHandle event) const override {
    return B::is_complete(context_, as_event(event));
  }
  void synchronize_event(EventHandle event) const override {
    B::synchronize_event(context_, as_event(event));
  }
  void wait(StreamHandle stream, EventHandle event) const override {
    B::wait(context_, as_stream(stream), as_event(event));
  }

 private:
  using Event = typename B::Event;

  /// Any other kind of event, such as a smart pointer, is kept on the heap.
  static constexpr bool event_is_pointer = std::is_pointer_v<Event>;

  static const typename B::Context& context_of(const Driver& other) noexcept {
    return static_cast<const DriverFor&>(other).context_;
  }
  static typename B::Handle& as_handle(const MemoryHandle& memory) noexcept {
    return *static_cast<typename B::Handle*>(memory.get());
  }
  static typename B::Stream as_stream(StreamHandle stream) noexcept {
    return std::bit_cast<typename B::Stream>(stream);
  }
  static Event as_event(EventHandle event) {
    if constexpr (event_is_pointer) {
      return static_cast<Event>(event);
    } else {
      return *static_cast<Event*>(event);
    }
  }

  const typename B::Context context_;
};

template <class B>
std::shared_ptr<const Driver> make_driver(const typename B::Context& context) {
  return std::make_shared<DriverFor<B>>(context);
}

}  // namespace vmm::detail
