#pragma once

#include <cstddef>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/growable_impl.hpp"
#include "vmm/region.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/allocator/growable_impl-inl.hpp"
#endif

namespace vmm {

template <Backend B>
class VmmAllocator;

/// Owns a large range of addresses whose pages come and go, with no move and no copy. An arena
/// pauses it with its tag, and backs up the committed pages only.
///
/// Destroying one that has no pages does not wait for the device.
///
/// Each call does all its work or none. `resize` and `commit_ahead` are for one thread at a time;
/// the other calls are thread-safe.
template <Backend B>
class GrowableBuffer {
 public:
  /// Holds nothing.
  GrowableBuffer() = default;

  [[nodiscard]] void* data() const noexcept { return impl_.data(); }
  /// As set by `resize`.
  [[nodiscard]] std::size_t size() const noexcept { return impl_.size(); }
  [[nodiscard]] std::size_t capacity() const noexcept { return impl_.capacity(); }
  [[nodiscard]] std::size_t page_size() const noexcept { return impl_.page_size(); }
  [[nodiscard]] std::size_t committed_bytes() const { return impl_.committed_bytes(); }
  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const {
    return impl_.is_committed(offset, bytes);
  }

  /// Growing commits the new bytes. Shrinking gives back every page after the new end.
  void resize(std::size_t bytes, Wait wait = Wait::device) { impl_.resize(bytes, wait); }

  /// Commits every page that the bytes touch. Pages that are committed cost no driver call.
  void commit(std::size_t offset, std::size_t bytes) { impl_.commit(offset, bytes); }

  /// The same, but the new pages are offloaded: see `PausableArena::offload`.
  void commit_offloaded(std::size_t offset, std::size_t bytes) {
    impl_.commit(offset, bytes, Location::host);
  }

  /// Starts committing the `bytes` after `size()` on a background thread, and returns at once. It
  /// stops quietly if memory runs out or the tag is paused; `resize` then commits for itself.
  void commit_ahead(std::size_t bytes) { impl_.commit_ahead(bytes); }

  /// Gives back whole pages; a range that cuts one is an error. It works while paused too.
  void decommit(std::size_t offset, std::size_t bytes, Wait wait = Wait::device) {
    impl_.decommit(offset, bytes, wait);
  }

  /// Points whole pages at the memory behind committed pages of `source`, which must have the same
  /// tag and page size, and may be this buffer. A page that points there already costs no driver
  /// call. Memory is charged and backed up once, lives while any page points at it, and stays
  /// shared after a pause.
  void alias(std::size_t offset, const GrowableBuffer& source, std::size_t source_offset,
             std::size_t bytes, Wait wait = Wait::device) {
    impl_.alias(offset, source.impl_, source_offset, bytes, wait);
  }

  /// Hands over all the addresses as a plain buffer, for one to free it on a stream.
  [[nodiscard]] Buffer into_buffer() && noexcept { return impl_.take_buffer(); }

 private:
  friend class VmmAllocator<B>;

  explicit GrowableBuffer(detail::GrowableImpl impl) noexcept : impl_(std::move(impl)) {}

  detail::GrowableImpl impl_;
};

}  // namespace vmm
