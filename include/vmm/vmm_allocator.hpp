#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "vmm/allocator_options.hpp"
#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/device.hpp"
#include "vmm/exported_buffer.hpp"
#include "vmm/growable_buffer.hpp"
#include "vmm/stats.hpp"
#include "vmm/tags.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#endif

namespace vmm {

/// Hands out device memory under tags. A large buffer has a reservation of its own; small and
/// stream-ordered ones share pages, but never across tags. Every call is thread-safe, and one that
/// throws has changed no buffer. A size of zero gives an empty buffer, and freeing null does
/// nothing.
template <Backend B>
class VmmAllocator {
 public:
  explicit VmmAllocator(const Device<B>& device, const AllocatorOptions& options = {})
      : device_(std::make_unique<const Device<B>>(device)),
        impl_(detail::AllocatorImpl::create(erase_backend(device), options)) {}
  VmmAllocator(VmmAllocator&&) noexcept = default;
  VmmAllocator& operator=(VmmAllocator&&) noexcept = default;
  ~VmmAllocator() = default;

  [[nodiscard]] const Device<B>& device() const {
    static_cast<void>(allocator_impl());
    return *device_;
  }

  /// The memory can be used at once, on any stream.
  [[nodiscard]] Buffer allocate(std::size_t size, TagName tag = default_tag) {
    return own(allocator_impl()->allocate(size, tag, std::nullopt), size);
  }

  /// The same at a multiple of `alignment`: a power of two, and at most the device's granularity.
  [[nodiscard]] Buffer allocate_aligned(std::size_t size, std::size_t alignment,
                                        TagName tag = default_tag) {
    return own(allocator_impl()->allocate_aligned(size, alignment, tag), size);
  }

  /// The same with new pages of its own, which can start offloaded: see `PausableArena::offload`.
  [[nodiscard]] Buffer allocate_with(std::size_t size, TagName tag,
                                     const AllocateOptions& options) {
    return own(allocator_impl()->allocate_with(size, tag, options), size);
  }

  /// The memory can be used by work that is ordered after what `stream` holds now. Under pressure
  /// it waits for earlier frees, but only until they make up the shortfall.
  [[nodiscard]] Buffer allocate_async(std::size_t size, typename B::Stream stream,
                                      TagName tag = default_tag) {
    return own(allocator_impl()->allocate(size, tag, detail::stream_handle<B>(stream)), size);
  }

  /// Reserves at least `capacity` bytes of addresses, and commits none.
  [[nodiscard]] GrowableBuffer<B> allocate_growable(std::size_t capacity, TagName tag = default_tag,
                                                    const GrowableOptions& options = {}) {
    return GrowableBuffer<B>{detail::GrowableImpl{allocator_impl(), capacity, tag, options}};
  }

  /// Frees a buffer that was `release`d, after waiting for the device. Its whole pages go back.
  /// During an `AnnouncedCapture` it returns at once, and they go back when that ends.
  void deallocate(void* data) {
    if (data != nullptr) allocator_impl()->free({data});
  }

  /// The same as `~Buffer` does it, for a caller that can do nothing about a failure.
  void deallocate_quietly(void* data) noexcept {
    if (data != nullptr && impl_) impl_->free_quietly({data});
  }

  /// Frees after the work that `stream` holds now, and returns at once. The memory stays mapped and
  /// charged, as cache. The stream can be destroyed as soon as this returns.
  void deallocate_async(void* data, typename B::Stream stream) {
    if (data != nullptr) allocator_impl()->free_async({data}, detail::stream_handle<B>(stream));
  }
  /// If this throws, `buffer` still owns the memory.
  void deallocate_async(Buffer&& buffer, typename B::Stream stream) {
    if (!buffer) return;
    allocator_impl()->free_async(detail::BufferSource::id_of(buffer),
                                 detail::stream_handle<B>(stream));
    static_cast<void>(buffer.release());
  }

  /// Makes a later `deallocate_async` of the buffer around `data` wait for the work that `stream`
  /// holds now. So call it after queuing that work.
  void record_use(const void* data, typename B::Stream stream) {
    if (data != nullptr) allocator_impl()->record_use(data, detail::stream_handle<B>(stream));
  }

  /// A buffer that was allocated, used or freed on a capturing stream belongs to that graph: once
  /// freed it is held, and given to nobody. Call this when the graphs are gone. Waits for the
  /// device. A name that is not among `tags()` is an error.
  void release_held(const Tags& tags = Tags::all()) {
    require_known(tags, "release_held");
    allocator_impl()->release_held(tags);
  }

  /// As `Device::copy` and `Device::fill`, but safe beside pauses. For a pointer into one of this
  /// allocator's buffers, they throw if the bytes leave the buffer or are not committed, if its tag
  /// is paused or in a model with no lease, or if they would write to a frozen tag. Like an
  /// allocation, they wait for a call that is changing the tag; one that comes later waits for
  /// them. In a callback they throw instead of waiting for a pause, a resume or a swap.
  void copy(void* to, const void* from, std::size_t size) const {
    allocator_impl()->copy(to, from, size);
  }
  void fill(void* to, std::byte value, std::size_t size) const {
    allocator_impl()->fill(to, value, size);
  }

  /// Gives back cached pages that streams are done with, until at most `keep` bytes are cached. It
  /// returns the bytes given back. It waits for the device only to finish a free that could not.
  std::size_t trim(std::size_t keep = 0) { return allocator_impl()->trim(keep); }

  /// The live buffer that `pointer` points into.
  [[nodiscard]] std::optional<BufferInfo> find(const void* pointer) const {
    return allocator_impl()->find(pointer);
  }

  [[nodiscard]] Stats stats(const Tags& tags = Tags::all()) const {
    return allocator_impl()->stats(tags);
  }

  /// The tags that have been used or given a setting, and not removed since. They are sorted.
  [[nodiscard]] std::vector<std::string> tags() const { return allocator_impl()->tags(); }

  /// Every tag, with its state, counters and regions.
  [[nodiscard]] std::string to_json() const { return allocator_impl()->to_json(); }

  /// Limits a tag's resident bytes, as `Quota::set_limit` does.
  void set_limit(TagName tag, std::size_t bytes) { allocator_impl()->set_limit(tag, bytes); }
  void set_margin(std::size_t bytes) { allocator_impl()->set_margin(bytes); }
  [[nodiscard]] std::size_t margin() const { return allocator_impl()->margin(); }
  void set_max_cached_bytes(std::size_t bytes) { allocator_impl()->set_max_cached_bytes(bytes); }

  /// Sets what a tag's memory is made able to do. It can change only while the tag has none. Each
  /// buffer of a shareable tag gets pages of its own, which start as zeros.
  void set_properties(TagName tag, MemoryProperties properties) {
    allocator_impl()->set_properties(tag, properties);
  }

  /// Waits for the device, then sets a peer's rights on a tag's present and future memory. No work
  /// may be queued on the tag meanwhile, not even work that only reads.
  void set_access(TagName tag, const Device<B>& peer, Access access) {
    allocator_impl()->set_access(tag, erase_backend(peer), access);
  }

  /// Forgets a tag that has no live or held buffers, with its limit, properties and peers. If it
  /// has cached memory, this waits for the device and gives that back. An unknown name does
  /// nothing.
  void remove_tag(TagName tag) { allocator_impl()->remove_tag(tag); }

  /// Exports the buffer at `data`, whose tag must be shareable.
  [[nodiscard]] ExportedBuffer export_buffer(const void* data) {
    return allocator_impl()->export_buffer(data);
  }

 protected:
  // These are for the layer above, and are not part of the public interface.

  void require_known(const Tags& tags, const char* operation) const {
    const detail::AllocatorImpl* allocator = allocator_impl().get();
    detail::AllocatorImpl::require_known({&allocator, 1}, tags, operation);
  }

  [[nodiscard]] const std::shared_ptr<detail::AllocatorImpl>& allocator_impl() const {
    if (!impl_) detail::fail(Cause::invalid_state, "this allocator was moved from");
    return impl_;
  }

 private:
  [[nodiscard]] Buffer own(detail::BufferId id, std::size_t size) const {
    return size != 0 ? detail::BufferSource::wrap(impl_, id, size) : Buffer{};
  }

  std::unique_ptr<const Device<B>> device_;  // On the heap, so that `device()` outlasts a move.
  std::shared_ptr<detail::AllocatorImpl> impl_;
};

}  // namespace vmm
