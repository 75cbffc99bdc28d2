#pragma once

#include <cstddef>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/arena/transfer_impl.hpp"
#include "vmm/detail/driver/driver_for.hpp"
#include "vmm/report.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/arena/transfer_impl-inl.hpp"
#endif

namespace vmm {

template <Backend B>
class PausableArena;

/// A pause, resume or swap that runs on a thread of its own, as do its hooks and callbacks. It may
/// outlive the arena, and all its calls are thread-safe. Destroying it waits for the end; a failure
/// that `wait` never threw then goes to the device's handler. Its own callbacks must not destroy
/// it.
template <Backend B>
class Transfer {
 public:
  Transfer(Transfer&&) noexcept = default;
  Transfer& operator=(Transfer&&) noexcept = default;
  ~Transfer() = default;

  /// Holds back later work on `stream` until the buffer that `data` points into has arrived. It
  /// returns once the buffer's copies are queued; from a file or with `verify`, once they are done.
  ///
  /// If the transfer fails after this has returned, the tags count as paused but keep their memory,
  /// so that the work does not fault. The next pause or resume takes it back.
  void block(typename B::Stream stream, const void* data) const {
    block(stream, data, detail::whole_buffer);
  }
  /// The same for some bytes of one buffer. They arrive in windows of 32 pages. A `size` of
  /// `unlimited` means all of the buffer.
  void block(typename B::Stream stream, const void* data, std::size_t size) const {
    impl_.block(detail::stream_handle<B>(stream), {data, size});
  }
  void block(typename B::Stream stream, const Buffer& buffer) const {
    block(stream, buffer.data());
  }

  /// Whether `wait` would return or throw at once.
  [[nodiscard]] bool is_done() const { return impl_.is_done(); }

  /// Returns or throws what the blocking call would have, as often as it is asked.
  Report wait() const { return impl_.wait(); }  // NOLINT(modernize-use-nodiscard)

 private:
  friend class PausableArena<B>;

  explicit Transfer(detail::TransferImpl impl) noexcept : impl_(std::move(impl)) {}

  detail::TransferImpl impl_;
};

}  // namespace vmm
