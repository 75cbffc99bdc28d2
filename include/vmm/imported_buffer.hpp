#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "vmm/exported_buffer.hpp"
#include "vmm/reservation.hpp"

namespace vmm {

/// Owns a mapping of another process's buffer, which stays good when that process frees it or dies.
/// It is charged to no quota. Destroying it waits for the device. A forked child has no part in it.
template <Backend B>
class ImportedBuffer {
 public:
  /// `Access::read` guards against mistakes, not against the importer, who chooses it.
  ImportedBuffer(const Device<B>& device, const ExportedBuffer& exported,
                 Access access = Access::read_write)
      : device_(device), access_(access), size_(exported.size()) {
    if (size_ == 0) detail::fail(Cause::invalid_argument, "import: the export was moved from");
    addresses_ = Reservation{device, exported.header_.mapped};
    map(exported);
  }

  [[nodiscard]] void* data() const noexcept { return addresses_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return data() != nullptr ? size_ : 0; }
  [[nodiscard]] bool is_mapped() const noexcept { return !mappings_.empty(); }

  /// Waits for the device and lets go of the memory, so that the exporter can pause it. The
  /// addresses stay reserved. After a failure, call it again.
  void unmap() {
    if (is_mapped()) device_.synchronize();
    for (Mapping<B>& mapping : mappings_) mapping.unmap(Wait::none);
    mappings_.clear();
    token_ = {};
  }

  /// After `unmap`: maps an export of the same size at the old addresses.
  void remap(const ExportedBuffer& exported) {
    if (is_mapped()) detail::fail(Cause::invalid_state, "remap: the import is still mapped");
    if (size() == 0 || exported.size() != size() || exported.header_.mapped > addresses_.size()) {
      detail::fail(Cause::invalid_argument, "remap: an export of " + format_size(exported.size()) +
                                                " does not fit an import of " +
                                                format_size(size()));
    }
    map(exported);
  }

 private:
  void map(const ExportedBuffer& exported) {
    const detail::ShareHeader& header = exported.header_;
    std::shared_ptr<void> token = exported.hold_token();
    std::vector<Mapping<B>> mappings;
    mappings.reserve(exported.chunks_.size());
    std::size_t offset = 0;
    for (const auto& chunk : exported.chunks_) {
      const std::size_t bytes = std::min<std::size_t>(header.chunk_size, header.mapped - offset);
      mappings.push_back(addresses_.map(
          offset, RawAllocation<B>::from_descriptor(device_, chunk.get(), bytes), access_));
      offset += bytes;
    }
    token_ = std::move(token);
    mappings_ = std::move(mappings);
  }

  Device<B> device_;
  Access access_;
  std::size_t size_;
  Reservation<B> addresses_;
  std::shared_ptr<void> token_;
  std::vector<Mapping<B>> mappings_;
};

}  // namespace vmm
