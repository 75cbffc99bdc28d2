#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/device.hpp"

namespace vmm::detail {

/// What a `GrowableBuffer` forwards to: see there.
class GrowableImpl {
 public:
  GrowableImpl() = default;
  GrowableImpl(const std::shared_ptr<AllocatorImpl>& allocator, std::size_t capacity,
               std::string_view tag, const GrowableOptions& options);

  [[nodiscard]] void* data() const noexcept { return buffer_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return buffer_ ? size_ : 0; }
  [[nodiscard]] std::size_t capacity() const noexcept { return buffer_.size(); }
  [[nodiscard]] std::size_t page_size() const noexcept { return buffer_ ? page_size_ : 0; }
  [[nodiscard]] std::size_t committed_bytes() const;
  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const;

  void resize(std::size_t bytes, Wait wait);
  void commit(std::size_t offset, std::size_t bytes, Location location = Location::device);
  void commit_ahead(std::size_t bytes);
  void decommit(std::size_t offset, std::size_t bytes, Wait wait);
  void alias(std::size_t offset, const GrowableImpl& source, std::size_t source_offset,
             std::size_t bytes, Wait wait);

  [[nodiscard]] Buffer take_buffer() noexcept { return std::move(buffer_); }
  /// Throws if the buffer is empty.
  [[nodiscard]] RegionImpl& region() const;

 private:
  [[nodiscard]] CaptureExclusions exclude_captures(Wait wait) const;
  void commit_once(Range range, Target target);

  Buffer buffer_;  // Keeps the two below alive.
  AllocatorImpl* allocator_ = nullptr;
  Segment* segment_ = nullptr;
  std::size_t page_size_ = 0;
  std::size_t size_ = 0;
};

}  // namespace vmm::detail
