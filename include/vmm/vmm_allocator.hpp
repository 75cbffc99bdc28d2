#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/claim.hpp"
#include "vmm/detail/allocator/core.hpp"
#include "vmm/detail/allocator/dump.hpp"
#include "vmm/device.hpp"
#include "vmm/exported_buffer.hpp"
#include "vmm/growable_buffer.hpp"
#include "vmm/quota.hpp"
#include "vmm/stats.hpp"
#include "vmm/tags.hpp"

namespace vmm {

template <Backend B>
class PausableArena;

struct AllocatorOptions {
  Quota quota = {};
  /// Device memory to leave free for others.
  std::size_t margin = 0;
  /// Above this, each free gives back the whole pages that streams are done with.
  std::size_t max_cached_bytes = unlimited;
};

struct GrowableOptions {
  /// A multiple of the device's granularity, which is the default. Larger pages are much quicker to
  /// commit and to pause.
  std::size_t page_size = 0;
};

/// A live buffer, as `find` describes it.
struct BufferInfo {
  void* data = nullptr;
  std::size_t size = 0;  ///< For a growable buffer, its capacity.
  std::string tag;
};

/// Hands out device memory under tags. A large buffer has a reservation of its own; small and
/// stream-ordered ones share pages, but never across tags. Every call is thread-safe, and one that
/// throws has changed no buffer. A size of zero gives an empty buffer, and freeing null does
/// nothing.
template <Backend B>
class VmmAllocator {
 public:
  explicit VmmAllocator(const Device<B>& device, const AllocatorOptions& options = {});
  VmmAllocator(VmmAllocator&&) noexcept = default;
  VmmAllocator& operator=(VmmAllocator&&) noexcept = default;
  ~VmmAllocator() = default;

  [[nodiscard]] const Device<B>& device() const { return core()->device(); }

  /// The memory can be used at once, on any stream.
  [[nodiscard]] Buffer allocate(std::size_t size, std::string_view tag = default_tag);

  /// The memory can be used by work that is ordered after what `stream` holds now. Under pressure
  /// it waits for earlier frees, but only until they make up the shortfall.
  [[nodiscard]] Buffer allocate_async(std::size_t size, typename B::Stream stream,
                                      std::string_view tag = default_tag) {
    return wrap(core()->allocate(size, tag, stream), size);
  }

  /// Reserves at least `capacity` bytes of addresses, and commits none.
  [[nodiscard]] GrowableBuffer<B> allocate_growable(std::size_t capacity,
                                                    std::string_view tag = default_tag,
                                                    const GrowableOptions& options = {}) {
    const std::size_t page = options.page_size != 0 ? options.page_size : device().granularity();
    detail::check_aligned(detail::checked_round_up(page, 1, "page_size"), device().granularity(),
                          "page_size");
    capacity = detail::checked_round_up(capacity, page, "allocate_growable");
    detail::Lock lock = books().lock();
    detail::Tag<B>& owner = books().tag(tag);
    books().admit(owner, lock);
    if (capacity == 0) return {};
    const detail::Visit<B> visit{books(), owner};
    auto& span = add_span(books(), owner, detail::Span<B>::Kind::growable, capacity, page, lock);
    try {
      books().prepare_to_open();
    } catch (...) {
      books().remove_span(span, lock);
      throw;
    }
    books().open(span.single, 0);
    return {wrap({span.data, span.single.serial}, capacity), *core_, span};
  }

  /// Frees a buffer that was `release`d, after waiting for the device. Its whole pages go back.
  void deallocate(void* data) {
    if (data != nullptr) core()->free({data});
  }

  /// Frees after the work that `stream` holds now, and returns at once. The memory stays mapped and
  /// charged, as cache. The stream can be destroyed as soon as this returns.
  void deallocate_async(void* data, typename B::Stream stream) {
    if (data != nullptr) core()->free({data}, stream);
  }
  /// If this throws, `buffer` still owns the memory.
  void deallocate_async(Buffer&& buffer, typename B::Stream stream) {
    if (buffer) core()->free(detail::BufferSource::ticket_of(buffer), stream);
    static_cast<void>(buffer.release());
  }

  /// Makes a later `deallocate_async` of the buffer around `data` wait for the work that `stream`
  /// holds now. So call it after queuing that work.
  void record_use(const void* data, typename B::Stream stream) {
    if (data != nullptr) core()->record_use(data, stream);
  }

  /// A buffer that was allocated, used or freed on a capturing stream belongs to that graph: once
  /// freed it is held, and given to nobody. Call this when the graphs are gone. Waits for the
  /// device.
  void release_held(const Tags& tags = Tags::all()) { core()->release_held(tags); }

  /// Gives back cached pages that streams are done with, until at most `keep` bytes are cached. It
  /// waits for nothing, and returns the bytes given back.
  std::size_t trim(std::size_t keep = 0) {
    detail::Lock lock = books().lock();
    return core_->cache().trim(keep, lock);
  }

  /// The live buffer that `pointer` points into.
  [[nodiscard]] std::optional<BufferInfo> find(const void* pointer) const {
    const detail::Lock lock = books().lock();
    const detail::Block* block = books().buffer_around(pointer);
    if (block == nullptr) return std::nullopt;
    return BufferInfo{block->data, books().extent_of(*block), detail::span_of<B>(*block).tag.name};
  }

  [[nodiscard]] Stats stats(const Tags& tags = Tags::all()) const {
    const detail::Lock lock = books().lock();
    Stats total;
    for (const auto& [name, tag] : books().tags()) {
      if (tags.contains(name)) total += tag.stats();
    }
    return total;
  }

  /// Every tag, with its state, counters and regions.
  [[nodiscard]] std::string to_json() const {
    const detail::Lock lock = books().lock();
    return detail::json_of(books());
  }

  /// Limits a tag's resident bytes, as `Quota::set_limit` does.
  void set_limit(std::string_view tag, std::size_t bytes) {
    known(tag).funding.resident->set_limit(bytes);
  }
  void set_margin(std::size_t bytes) { core()->margin() = bytes; }
  void set_max_cached_bytes(std::size_t bytes) {
    detail::Lock lock = books().lock();
    core_->cache().trim(bytes, lock);
    core_->cache().set_cap(bytes);
  }

  /// Sets what a tag's memory is made able to do. It can change only while the tag has none. Each
  /// buffer of a shareable tag gets pages of its own, which start as zeros.
  void set_properties(std::string_view tag, MemoryProperties properties) {
    detail::Tag<B>& owner = known(tag);
    detail::Claim<B> claim{core_, tag};
    claim.seal();
    const detail::Lock lock = books().lock();
    if (properties != owner.properties && !owner.spans.empty()) {
      detail::fail(Cause::invalid_state,
                   "set_properties: " + detail::quoted_tag(tag) + " has memory already");
    }
    owner.properties = properties;
  }

  /// Sets a peer's rights on a tag's present and future memory. Waits for the device.
  void set_access(std::string_view tag, const Device<B>& peer, Access access) {
    if (peer == device()) {
      detail::fail(Cause::invalid_argument, "set_access: the allocator's own device is no peer");
    }
    detail::Tag<B>& owner = known(tag);
    detail::Claim<B> claim{core_, tag};
    claim.seal();
    if (owner.resident_bytes() != 0) owner.rights.settle();
    detail::set_rights(books(), owner, owner.rights.with(peer, access));
  }

  /// Exports the buffer at `data`, whose tag must be shareable.
  [[nodiscard]] ExportedBuffer export_buffer(const void* data) {
    detail::Lock lock = books().lock();
    const auto block = [&]() -> auto& { return books().buffer_at(data, 0, "export"); };
    detail::Tag<B>& tag = detail::span_of<B>(block()).tag;
    books().await(tag, lock);
    const auto span = detail::span_of<B>(block()).shared_from_this();
    if (tag.paused || !tag.properties.shareable || span->kind != detail::Span<B>::Kind::fixed) {
      detail::fail(Cause::invalid_state,
                   "export: " + detail::quoted_tag(tag.name) +
                       (tag.paused                  ? " is paused"
                        : !tag.properties.shareable ? " is not shareable"
                                                    : "'s buffer is growable"));
    }
    ExportedBuffer exported;
    exported.header_ = {
        .size = block().requested, .mapped = block().size, .chunk_size = span->page};
    exported.lease_ = span->lend();
    const detail::Visit<B> visit{books(), tag};
    const detail::Unlocked unlocked{lock};
    span->chunks.for_each_allocation([&](const RawAllocation<B>& memory) {
      exported.chunks_.push_back(detail::FileDescriptor{memory.to_descriptor(), "export"});
    });
    return exported;
  }

 private:
  friend class PausableArena<B>;

  [[nodiscard]] const std::shared_ptr<detail::Core<B>>& core() const {
    if (!core_) detail::fail(Cause::invalid_state, "this allocator was moved from");
    return core_;
  }
  [[nodiscard]] detail::Books<B>& books() const { return core()->books(); }

  detail::Tag<B>& known(std::string_view tag) {
    const detail::Lock lock = books().lock();
    return books().tag(tag);
  }

  [[nodiscard]] Buffer wrap(detail::Ticket ticket, std::size_t size) const {
    return size != 0 ? detail::BufferSource::wrap(core_, ticket, size) : Buffer{};
  }

  std::shared_ptr<detail::Core<B>> core_;
};

// Compilers instantiate inline members in spite of `extern template`, so these are not inline.

template <Backend B>
VmmAllocator<B>::VmmAllocator(const Device<B>& device, const AllocatorOptions& options)
    : core_(detail::make_process_local<detail::Core<B>>(
          device, detail::account_of(options.quota), options.margin, options.max_cached_bytes)) {}

template <Backend B>
Buffer VmmAllocator<B>::allocate(std::size_t size, std::string_view tag) {
  return wrap(core()->allocate(size, tag, std::nullopt), size);
}

}  // namespace vmm
