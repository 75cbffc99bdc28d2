#pragma once

// CCCL 3.0 hides <cuda/memory_resource> behind this macro. With that version, define it yourself if
// something includes that header before this one.
#ifndef LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif

#include <bit>
#include <cstddef>
#include <cuda/memory_resource>
#include <cuda/version>
#include <string>
#include <string_view>

#if __has_include(<cuda/stream>)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif

#include "vmm/backend/cuda.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm {

/// One tag of an allocator or an arena as a `cuda::mr` resource, for RMM, Thrust and CCCL. The
/// allocator must outlive it, and stay where it is. Frees never throw: a failure goes to the
/// device's handler, and the memory stays allocated.
class CudaResource {
 public:
  static constexpr std::size_t default_alignment = detail::buffer_alignment;

  explicit CudaResource(VmmAllocator<Cuda>& allocator, TagName tag = default_tag)
      : allocator_(&allocator), tag_(std::string_view{tag}) {}

  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return aligned(allocator_->allocate_async(padded(bytes, alignment), stream.get(), tag_),
                   alignment);
  }
  void deallocate(cuda::stream_ref stream, void* data, std::size_t /*bytes*/,
                  std::size_t alignment = default_alignment) const noexcept {
    allocator_->device().quietly(
        [&] { allocator_->deallocate_async(start_of(data, alignment), stream.get()); });
  }

  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return aligned(allocator_->allocate(padded(bytes, alignment), tag_), alignment);
  }
  /// Waits for the device, as `~Buffer` does.
  void deallocate_sync(void* data, std::size_t /*bytes*/,
                       std::size_t alignment = default_alignment) const noexcept {
    allocator_->device().quietly(
        [&] { allocator_->deallocate_quietly(start_of(data, alignment)); });
  }

#if CCCL_VERSION < 3001000  // The same four, as they were called until then.
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* data, std::size_t bytes, std::size_t alignment,
                        cuda::stream_ref stream) const noexcept {
    deallocate(stream, data, bytes, alignment);
  }
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* data, std::size_t bytes, std::size_t alignment) const noexcept {
    deallocate_sync(data, bytes, alignment);
  }
#endif

  /// Memory from one can be freed through the other, whatever their tags.
  friend bool operator==(const CudaResource& a, const CudaResource& b) noexcept {
    return a.allocator_ == b.allocator_;
  }

  friend constexpr void get_property(const CudaResource& /*unused*/,
                                     cuda::mr::device_accessible /*unused*/) noexcept {}

 private:
  /// With room to move the start up to `alignment`.
  static std::size_t padded(std::size_t bytes, std::size_t alignment) {
    if (!std::has_single_bit(alignment)) {
      detail::fail(Cause::invalid_argument,
                   "allocate: the alignment " + std::to_string(alignment) + " is no power of two");
    }
    if (bytes == 0) return 0;
    return detail::checked_round_up(bytes, 1, "allocate") +
           detail::excess(alignment, default_alignment);
  }

  static void* aligned(Buffer buffer, std::size_t alignment) noexcept {
    return reinterpret_cast<void*>(
        detail::round_up(detail::address_of(buffer.release()), alignment));
  }

  void* start_of(void* data, std::size_t alignment) const {
    if (alignment <= default_alignment) return data;
    const auto buffer = allocator_->find(data);
    return buffer ? buffer->data : data;
  }

  VmmAllocator<Cuda>* allocator_;
  std::string tag_;
};

#if CCCL_VERSION < 3001000
static_assert(cuda::mr::async_resource_with<CudaResource, cuda::mr::device_accessible>);
#else
static_assert(cuda::mr::resource_with<CudaResource, cuda::mr::device_accessible>);
static_assert(cuda::mr::synchronous_resource_with<CudaResource, cuda::mr::device_accessible>);
#endif

}  // namespace vmm
