#pragma once

#include <cstddef>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/driver/driver_for.hpp"
#include "vmm/detail/residency/residency_impl.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/residency/residency_impl-inl.hpp"
#endif

namespace vmm {

template <Backend B>
class Residency;

/// Keeps a model awake. While it lives the model is not evicted, and a call that would pause,
/// release, freeze, unfreeze or remove one of its tags throws. It may end on any thread, and may
/// outlive the residency and the arena.
template <Backend B>
class Lease {
 public:
  /// Holds nothing.
  Lease() = default;
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&&) noexcept = default;
  ~Lease() = default;

  explicit operator bool() const noexcept { return impl_.is_active(); }

  /// For a lease from `acquire_streamed`: as `Transfer::block`. If the model has arrived, these do
  /// nothing. If its wake has failed, they throw that failure.
  void block(typename B::Stream stream, const void* data) const {
    block(stream, data, detail::whole_buffer);
  }
  void block(typename B::Stream stream, const void* data, std::size_t size) const {
    impl_.block(detail::stream_handle<B>(stream), {data, size});
  }
  void block(typename B::Stream stream, const Buffer& buffer) const {
    block(stream, buffer.data());
  }
  /// The same for all of the model, and for this thread.
  void wait() const { impl_.wait(); }

  /// Work that is queued already is safe, since an eviction waits for the device.
  void end() noexcept { impl_.end(); }

  /// Returns at once, but the model counts as in use until `stream` has done the work that it holds
  /// now. So other models are evicted first. If this throws, the lease lives on.
  void end_after(typename B::Stream stream) { impl_.end_after(detail::stream_handle<B>(stream)); }

 private:
  friend class Residency<B>;

  explicit Lease(detail::LeaseImpl impl) noexcept : impl_(std::move(impl)) {}

  detail::LeaseImpl impl_;
};

}  // namespace vmm
