#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

class Buffer;

/// A live buffer, as `VmmAllocator::find` describes it.
struct BufferInfo {
  void* data = nullptr;
  std::size_t size = 0;  ///< For a growable buffer, its capacity.
  std::string tag;
};

namespace detail {

inline constexpr std::size_t buffer_alignment = 256;

/// Identifies a live buffer to its allocator.
struct BufferId {
  void* data = nullptr;
  std::uint64_t serial = 0;  ///< Zero matches whichever buffer is at `data`.
};

/// An allocator, as its buffers see it.
class BufferSource {
 public:
  virtual void on_buffer_destroyed(BufferId id) noexcept = 0;

  static Buffer wrap(std::shared_ptr<BufferSource> source, BufferId id, std::size_t size);
  static BufferId id_of(const Buffer& buffer);

 protected:
  ~BufferSource() = default;
};

}  // namespace detail

/// Owns device memory from an allocator or an arena, which it may outlive. The address never
/// changes, and is aligned to at least 256 bytes.
class Buffer {
 public:
  /// An empty buffer: null, of size zero.
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer{std::move(other)}.swap(*this);
    return *this;
  }

  /// Waits for the device, then frees. During an `AnnouncedCapture` that is done when it ends. If
  /// the wait is refused, as during any other capture, the error goes to the device's handler. The
  /// memory is then freed by the next free, trim or pause, or when memory runs out.
  ~Buffer() {
    if (source_) source_->on_buffer_destroyed(id_);
  }

  [[nodiscard]] void* data() const noexcept { return id_.data; }
  /// The size that was asked for.
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  explicit operator bool() const noexcept { return size_ != 0; }

  /// Frees now, as the destructor does.
  void reset() noexcept { *this = Buffer{}; }

  /// Gives up ownership. The memory then lasts until it is deallocated by its address, or until the
  /// allocator and all its other buffers are gone.
  [[nodiscard]] void* release() noexcept {
    Buffer taken{std::move(*this)};
    taken.source_.reset();
    return taken.data();
  }

 private:
  friend class detail::BufferSource;

  void swap(Buffer& other) noexcept {
    std::swap(source_, other.source_);
    std::swap(id_, other.id_);
    std::swap(size_, other.size_);
  }

  std::shared_ptr<detail::BufferSource> source_;
  detail::BufferId id_;
  std::size_t size_ = 0;
};

inline Buffer detail::BufferSource::wrap(std::shared_ptr<BufferSource> source, BufferId id,
                                         std::size_t size) {
  Buffer buffer;
  buffer.source_ = std::move(source);
  buffer.id_ = id;
  buffer.size_ = size;
  return buffer;
}

inline detail::BufferId detail::BufferSource::id_of(const Buffer& buffer) { return buffer.id_; }

}  // namespace vmm
