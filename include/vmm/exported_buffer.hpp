#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/allocator/share_header.hpp"
#include "vmm/detail/os/descriptor_socket.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm {

template <Backend B>
class ImportedBuffer;

namespace detail {
class AllocatorImpl;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final.
}

/// A buffer as file descriptors, on its way to another process. It keeps the memory alive. The
/// buffer's tag cannot be paused while any process has one of these, or a mapped import made from
/// one.
class ExportedBuffer {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return chunks_.empty() ? 0 : header_.size; }

  /// Blocks until all is written to a connected Unix socket.
  void send(int socket) const {
    if (size() == 0) detail::fail(Cause::invalid_state, "send: the export was moved from");
    detail::ShareHeader header = header_;
    detail::DescriptorMessage{bytes_of(header)}.send(socket, token_.get());
    std::byte filler{};
    for (const auto& chunk : chunks_) {
      detail::DescriptorMessage{bytes_of(filler)}.send(socket, chunk.get());
    }
  }

  /// Blocks until what `send` wrote has arrived.
  [[nodiscard]] static ExportedBuffer receive(int socket) {
    ExportedBuffer got;
    got.token_ = detail::DescriptorMessage{bytes_of(got.header_)}.receive(socket);
    got.header_.check();
    std::byte filler{};
    while (got.chunks_.size() < got.header_.chunks()) {
      got.chunks_.push_back(detail::DescriptorMessage{bytes_of(filler)}.receive(socket));
    }
    return got;
  }

 private:
  template <Backend B>
  friend class ImportedBuffer;
  friend class detail::AllocatorImpl;

  ExportedBuffer() = default;

  template <class T>
  static std::span<std::byte> bytes_of(T& value) {
    return std::as_writable_bytes(std::span<T>{&value, 1});
  }

  detail::ShareHeader header_;
  detail::FileDescriptor token_;  // The exporter watches for all copies of this to go.
  std::vector<detail::FileDescriptor> chunks_;
};

}  // namespace vmm
