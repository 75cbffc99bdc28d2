#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <cstddef>
#include <memory>
#include <span>

#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/descriptor_socket.hpp"
#include "vmm/exported_buffer.hpp"  // NOLINT(misc-header-include-cycle)

namespace vmm {

namespace detail {
template <class T>
std::span<std::byte> writable_bytes_of(T& value) {
  return std::as_writable_bytes(std::span<T>{&value, 1});
}
}  // namespace detail

VMM_INLINE void ExportedBuffer::send(int socket) const {
  if (size() == 0) detail::fail(Cause::invalid_state, "send: the export was moved from");
  detail::ShareHeader header = header_;
  detail::DescriptorMessage{detail::writable_bytes_of(header)}.send(socket, token_.get());
  std::byte filler{};
  for (const auto& chunk : chunks_) {
    detail::DescriptorMessage{detail::writable_bytes_of(filler)}.send(socket, chunk.get());
  }
}

VMM_INLINE ExportedBuffer ExportedBuffer::receive(int socket) {
  ExportedBuffer got;
  got.token_ = detail::DescriptorMessage{detail::writable_bytes_of(got.header_)}.receive(socket);
  got.header_.check();
  std::byte filler{};
  while (got.chunks_.size() < got.header_.chunks()) {
    got.chunks_.push_back(
        detail::DescriptorMessage{detail::writable_bytes_of(filler)}.receive(socket));
  }
  return got;
}

// A mapping holds it, since a forked child inherits every descriptor, and would keep the exporter
// from pausing.
VMM_INLINE std::shared_ptr<void> ExportedBuffer::hold_token() const {
  void* const mapping = ::mmap(nullptr, 1, PROT_NONE, MAP_SHARED, token_.get(), 0);
  if (mapping == MAP_FAILED) {
    return std::make_shared<detail::FileDescriptor>(::fcntl(token_.get(), F_DUPFD_CLOEXEC, 0),
                                                    "import");
  }
  ::madvise(mapping, 1, MADV_DONTFORK);
  return {mapping, [home = detail::Process::generation()](void* address) {
            if (detail::Process::is(home)) ::munmap(address, 1);
          }};
}

}  // namespace vmm
