#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "vmm/backend/backend.hpp"

namespace vmm::detail {

// A backend's own types, without their names.
using StreamHandle = void*;
using EventHandle = void*;
using MemoryHandle = std::shared_ptr<void>;

class HostQueue;

/// Whether the streams of `B` are those of `Host`, which run kernels on the CPU.
template <Backend B>
inline constexpr bool has_host_streams = std::same_as<typename B::Stream, HostQueue*>;

/// A backend's constants: see `Backend`.
struct BackendTraits {
  std::string_view name;
  bool needs_equal_chunks;
  bool tracks_streams;
  bool may_hoard_reserved;
  bool has_host_streams;  ///< See `has_host_streams<B>`.
};

/// One device of some backend, as virtual functions. Each does what the function of that name in
/// `Backend` does. Code that is written against this is compiled once for all backends.
class Driver {
 public:
  explicit Driver(BackendTraits traits) noexcept : traits_(traits) {}
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  [[nodiscard]] const BackendTraits& traits() const noexcept { return traits_; }

  /// The backend's `Scope`, which ends when the result is destroyed.
  [[nodiscard]] virtual std::shared_ptr<void> make_scope() const = 0;
  [[nodiscard]] virtual MemoryInfo memory_info() const = 0;
  /// Here and in `set_access`, the other driver is of the same backend.
  [[nodiscard]] virtual bool can_access(const Driver& owner) const = 0;
  virtual void synchronize_device() const = 0;

  [[nodiscard]] virtual MemoryHandle create(std::size_t size, MemoryProperties wanted) const = 0;
  virtual void release(const MemoryHandle& memory) const = 0;
  [[nodiscard]] virtual int export_handle(const MemoryHandle& memory) const = 0;
  [[nodiscard]] virtual MemoryHandle import_handle(int fd, std::size_t size) const = 0;

  [[nodiscard]] virtual std::byte* reserve(std::size_t size, std::byte* hint) const = 0;
  virtual void unreserve(std::byte* address, std::size_t size) const = 0;
  virtual void map(std::byte* address, std::size_t size, const MemoryHandle& memory) const = 0;
  virtual void set_access(std::byte* address, std::size_t size, const Driver& user,
                          Access access) const = 0;
  /// Throws if the backend has no such function.
  virtual void allow_host_reads(std::byte* address, std::size_t size) const = 0;
  virtual void unmap(std::byte* address, std::size_t size) const = 0;

  [[nodiscard]] virtual std::byte* register_host(std::byte* data, std::size_t size) const = 0;
  virtual void unregister_host(std::byte* data) const = 0;

  [[nodiscard]] virtual StreamHandle create_stream() const = 0;
  virtual void destroy_stream(StreamHandle stream) const = 0;
  virtual void synchronize_stream(StreamHandle stream) const = 0;
  /// Returns whether it set `id`. GCC would return an optional in a way that stalls the CPU.
  [[nodiscard]] virtual bool identify(StreamHandle stream, std::uint64_t& id) const = 0;
  virtual void copy(void* to, const void* from, std::size_t size, StreamHandle stream) const = 0;
  virtual void fill(void* to, std::byte value, std::size_t size, StreamHandle stream) const = 0;

  [[nodiscard]] virtual EventHandle create_event() const = 0;
  virtual void destroy_event(EventHandle event) const = 0;
  virtual void record(EventHandle event, StreamHandle stream) const = 0;
  [[nodiscard]] virtual bool is_complete(EventHandle event) const = 0;
  virtual void synchronize_event(EventHandle event) const = 0;
  virtual void wait(StreamHandle stream, EventHandle event) const = 0;

 private:
  BackendTraits traits_;
};

}  // namespace vmm::detail
