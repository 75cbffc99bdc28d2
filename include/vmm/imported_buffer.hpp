#pragma once

#include <fcntl.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "vmm/exported_buffer.hpp"
#include "vmm/reservation.hpp"

namespace vmm {

/// Owns a mapping of another process's buffer, which stays good when that process frees it or dies.
/// It is charged to no quota. Destroying it waits for the device.
template <Backend B>
class ImportedBuffer {
 public:
  /// `Access::read` guards against mistakes, not against the importer, who chooses it.
  ImportedBuffer(const Device<B>& device, const ExportedBuffer& exported,
                 Access access = Access::read_write)
      : size_(exported.size()) {
    if (size_ == 0) detail::fail(Cause::invalid_argument, "import: the export was moved from");
    const detail::ShareHeader& header = exported.header_;
    token_ = {::fcntl(exported.token_.get(), F_DUPFD_CLOEXEC, 0), "import"};
    Reservation range{device, header.mapped};
    mappings_.reserve(exported.chunks_.size());
    std::size_t offset = 0;
    for (const auto& chunk : exported.chunks_) {
      const std::size_t bytes = std::min<std::size_t>(header.chunk_size, header.mapped - offset);
      mappings_.push_back(
          range.map(offset, RawAllocation<B>::from_descriptor(device, chunk.get(), bytes), access));
      offset += bytes;
    }
  }

  [[nodiscard]] void* data() const noexcept {
    return mappings_.empty() ? nullptr : mappings_.front().data();
  }
  [[nodiscard]] std::size_t size() const noexcept { return mappings_.empty() ? 0 : size_; }

 private:
  detail::FileDescriptor token_;
  std::vector<Mapping<B>> mappings_;
  std::size_t size_;
};

}  // namespace vmm
