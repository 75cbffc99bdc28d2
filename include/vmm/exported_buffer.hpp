#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/allocator/share_header.hpp"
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
  void send(int socket) const;

  /// Blocks until what `send` wrote has arrived.
  [[nodiscard]] static ExportedBuffer receive(int socket);

 private:
  template <Backend B>
  friend class ImportedBuffer;
  friend class detail::AllocatorImpl;

  ExportedBuffer() = default;

  /// Keeps the token alive for this process alone.
  [[nodiscard]] std::shared_ptr<void> hold_token() const;

  detail::ShareHeader header_;
  detail::FileDescriptor token_;  // The exporter watches for all copies of this to go.
  std::vector<detail::FileDescriptor> chunks_;
};

}  // namespace vmm

#ifndef VMM_COMPILED
#include "vmm/detail/allocator/exported_buffer-inl.hpp"
#endif
