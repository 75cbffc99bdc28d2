#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/detail/allocator/buffer_access.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/allocator/held_blocks-inl.hpp"
#include "vmm/detail/allocator/json_dump.hpp"
#include "vmm/detail/allocator/placement.hpp"
#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/allocator/unknown_tag.hpp"
#include "vmm/detail/base/background_thread.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/region/region_impl-inl.hpp"

namespace vmm::detail {

/// Runs `step` with the lock given up, while a second free of the block is refused.
template <class Step>
void while_freeing(Block& block, Lock& lock, Step step) {
  struct MakeLiveAgain {
    Block& block;
    ~MakeLiveAgain() { block.state = Block::State::live; }
  };
  block.state = Block::State::freeing;
  const MakeLiveAgain afterwards{block};
  const Unlocked unlocked{lock};
  step();
}

/// A fence after the work now on `stream`; none if the stream is capturing.
inline Fence fence_after(const AnyDevice& device, FenceTracker& fences, StreamHandle stream) {
  const std::optional<std::uint64_t> id = AnyBackend::identify(device.context(), stream);
  return id ? fences.signal(stream, *id) : Fence{};
}

/// One fence that stands for `fence` and for the block's recorded uses.
[[gnu::noinline]] inline Fence join_uses(FenceTracker& fences, Block& block, Fence fence,
                                         Lock& lock) {
  FenceSet all = block.uses->fences;
  all.add(fence);
  while_freeing(block, lock, [&] { fence = fences.join(all); });
  return fence;
}

inline BufferLocation location_of(const Block& block) {
  Segment& segment = *block.segment;
  const std::size_t begin = address_of(block.data);
  return {segment.tag().name,
          &segment.region,
          {begin, begin + usable_size(block)},
          segment.kind == Segment::Kind::growable};
}

VMM_INLINE std::shared_ptr<AllocatorImpl> AllocatorImpl::create(const AnyDevice& device,
                                                                const AllocatorOptions& options) {
  return make_process_local<AllocatorImpl>(device, options);
}

VMM_INLINE AllocatorImpl::AllocatorImpl(const AnyDevice& device, const AllocatorOptions& options)
    : device_(device),
      margin_(std::make_shared<Margin>(options.margin)),
      registry_(std::make_unique<Registry>(
          device, Accounts{.resident = account_of(options.quota),
                           .margin = margin_,
                           .host_chunks = std::make_shared<HostChunkPool>(device)})),
      cache_(std::make_unique<Cache>(*registry_, options.max_cached_bytes)),
      background_(std::make_unique<BackgroundThread>()) {}

VMM_INLINE AllocatorImpl::~AllocatorImpl() = default;

[[gnu::noinline]] inline void add_allocation_context(Error& error, std::size_t size,
                                                     std::string_view tag) {
  add_context(error, "allocate " + format_size(size) + " in " + quoted_tag(tag));
}

// This and `free_async` are the hot path. A compiler stops inlining in a large file, so they are
// flattened, and what they seldom call is marked `noinline`.
[[gnu::flatten]] VMM_INLINE BufferId AllocatorImpl::allocate(std::size_t size, std::string_view tag,
                                                             std::optional<StreamHandle> stream,
                                                             std::size_t alignment,
                                                             const AllocateOptions* options) try {
  for (Target target = Target::device;;) {
    try {
      return allocate_once(size, tag, stream, alignment, options, target);
    } catch (const OutOfMemory& error) {
      // Making room waits for the device, which would end a capture.
      const bool is_capturing = stream && !AnyBackend::identify(device_.context(), *stream);
      if (!is_capturing && ask_for_room(tag, error)) continue;
      if (!allow_overflow(tag, error, target)) throw;
    }
  }
} catch (Error& error) {
  add_allocation_context(error, size, tag);
  throw;
}

VMM_INLINE BufferId AllocatorImpl::allocate_aligned(std::size_t size, std::size_t alignment,
                                                    std::string_view tag) {
  if (!std::has_single_bit(alignment) || alignment > device_.granularity()) {
    fail(Cause::invalid_argument,
         "allocate_aligned: the alignment is " + std::to_string(alignment) +
             ", but must be a power of two of at most " + format_size(device_.granularity()));
  }
  return allocate(size, tag, std::nullopt, std::max(alignment, buffer_alignment));
}

VMM_INLINE BufferId AllocatorImpl::allocate_with(std::size_t size, std::string_view tag,
                                                 const AllocateOptions& options) {
  check_aligned(checked_round_up(options.chunk_size, 1, "chunk_size"), device_.granularity(),
                "chunk_size");
  return allocate(size, tag, std::nullopt, buffer_alignment, &options);
}

inline BufferId AllocatorImpl::allocate_once(std::size_t size, std::string_view tag,
                                             std::optional<StreamHandle> stream,
                                             std::size_t alignment, const AllocateOptions* options,
                                             Target target) {
  Placement::Request request{checked_round_up(size, buffer_alignment, "round")};
  request.options = options;
  request.target = target;
  std::unique_ptr<StreamUses> uses;
  if (stream) {
    request.stream = *stream;
    request.stream_id = AnyBackend::identify(device_.context(), *stream);
    if (request.stream_id) {
      cache_->fences().order_after_earlier_streams(*stream, *request.stream_id);
    } else {
      uses = std::make_unique<StreamUses>();
      uses->in_graph = true;
    }
  }

  Registry& registry = *registry_;
  Lock lock = registry.lock();
  Tag& owner = registry.tag(tag);
  registry.require_writable(owner, lock);
  if (size == 0) return {};
  const std::size_t page = device_.granularity();
  request.own_segment =
      options != nullptr || owner.properties.shareable || (!stream && size >= page);
  if (!request.own_segment) request.size += alignment - buffer_alignment;
  registry.reserve_buffer();
  // Before a much larger block is cut up, it pays to learn what other streams have passed.
  const std::size_t slack = size < page ? 8 * page : size / 32;
  Block* block =
      request.own_segment ? nullptr : owner.heap.take(request.size, request.stream_id, slack);
  if (block == nullptr) block = &Placement{registry, *cache_, owner, lock, request}.run();
  if (alignment != buffer_alignment) block = &owner.heap.align(*block, alignment);
  registry.add_buffer(*block, size);
  block->uses = std::move(uses);
  return {block->data, block->serial};
}

[[gnu::noinline]] VMM_INLINE bool AllocatorImpl::ask_for_room(std::string_view tag,
                                                              const OutOfMemory& error) {
  if (!is_device_shortage(error)) return false;
  // The handler locks tags, and whoever has those may be waiting for this thread's.
  if (TagLock::is_held_by_this_thread()) return false;
  if (free_postponed()) return true;
  if (captures_of(device_).is_this_thread_capturing()) return false;
  std::shared_ptr<const PressureHandler> handler;
  {
    const Lock lock = registry_->lock();
    if (registry_->tag(tag).accounts.resident->room() < error.requested()) return false;
    handler = pressure_handler_.lock();
  }
  return handler && (*handler)(tag, shortfall_of(error));
}

[[gnu::noinline]] VMM_INLINE bool AllocatorImpl::allow_overflow(std::string_view tag,
                                                                const OutOfMemory& error,
                                                                Target& target) {
  if (target != Target::device || !is_device_shortage(error)) return false;
  const Lock lock = registry_->lock();
  if (!registry_->tag(tag).may_overflow()) return false;
  target = Target::device_or_host;
  return true;
}

VMM_INLINE void AllocatorImpl::free(BufferId id) {
  Lock lock = registry_->lock();
  Block& block = registry_->buffer(id, "deallocate");
  const Tag& tag = block.segment->tag();
  if (block.is_in_graph()) return hold(block);
  bool has_waited = false;
  // No work can be using a growable buffer that has no pages.
  if (committed_size(block) != 0 && (tag.quiesced || tag.physical_bytes() != 0)) {
    const auto no_captures = exclude_captures_to_free(tag);
    if (!no_captures) return postpone(block);
    const AccessList users = tag.access_list;
    while_freeing(block, lock, [&] { users.synchronize(); });
    has_waited = true;
  }
  block.fence = {};
  registry_->remove_buffer(block);
  cache_->put(block, lock);
  lock.unlock();
  if (has_waited) free_postponed();
}

[[gnu::flatten]] VMM_INLINE void AllocatorImpl::free_async(BufferId id, StreamHandle stream) {
  Registry& registry = *registry_;
  Cache& cache = *cache_;
  Fence fence = fence_after(device_, cache.fences(), stream);
  Lock lock = registry.lock();
  Block& block = registry.buffer(id, "deallocate");
  if (!fence.is_pending() || block.is_in_graph()) return hold(block);
  if (block.uses && !block.uses->fences.empty()) {
    fence = join_uses(cache.fences(), block, fence, lock);
  }
  block.segment->tag().heap.prepare_for_stream(fence.stream);
  block.fence = fence;
  registry.remove_buffer(block);
  cache.put(block, lock);
}

VMM_INLINE void AllocatorImpl::free_quietly(BufferId id) noexcept {
  if (device_.quietly([&] { free(id); })) return;
  device_.quietly([&] {
    const Lock lock = registry_->lock();
    Block* block = registry_->find_buffer(id.data);
    if (block == nullptr || block->data != id.data) return;
    if (id.serial == 0 || id.serial == block->serial) postpone(*block);
  });
}

VMM_INLINE void AllocatorImpl::hold(Block& block) noexcept {
  registry_->remove_buffer(block);
  block.segment->tag().hold(block);
}

VMM_INLINE void AllocatorImpl::postpone(Block& block) noexcept {
  registry_->remove_buffer(block);
  block.segment->tag().postpone(block);
  has_postponed_ = true;
}

VMM_INLINE void AllocatorImpl::record_use(const void* data, StreamHandle stream) {
  const Fence fence = fence_after(device_, cache_->fences(), stream);
  const Lock lock = registry_->lock();
  Block& block = registry_->buffer_holding(data, 0, "record_use");
  if (!block.uses) block.uses = std::make_unique<StreamUses>();
  block.uses->fences.add(fence);
  if (!fence.is_pending()) block.uses->in_graph = true;
}

VMM_INLINE void AllocatorImpl::run_copy_check(const void* data) const {
  Lock lock = registry_->lock();
  if (copy_check_.expired() || TagLock::is_held_by_this_thread()) return;
  const Block* block = registry_->find_buffer(data);
  if (block == nullptr) return;
  const std::string tag = block->segment->tag().name;
  const std::weak_ptr<const CopyCheck> weak_check = copy_check_;
  lock.unlock();
  if (const auto check = weak_check.lock()) (*check)(tag);
}

VMM_INLINE void AllocatorImpl::copy(void* to, const void* from, std::size_t size) const {
  if (size == 0) return;
  run_copy_check(to);
  run_copy_check(from);
  copy_without_lease(to, from, size);
}

VMM_INLINE void AllocatorImpl::copy_without_lease(void* to, const void* from,
                                                  std::size_t size) const {
  Lock lock = registry_->lock();
  const BufferAccess access{*registry_, lock, to, from, size, "copy"};
  const Unlocked unlocked{lock};
  device_.copy(to, from, size);
}

VMM_INLINE void AllocatorImpl::fill(void* to, std::byte value, std::size_t size) const {
  if (size == 0) return;
  run_copy_check(to);
  Lock lock = registry_->lock();
  const BufferAccess access{*registry_, lock, to, nullptr, size, "fill"};
  const Unlocked unlocked{lock};
  device_.fill(to, value, size);
}

VMM_INLINE std::size_t AllocatorImpl::trim(std::size_t keep) {
  free_postponed();
  Lock lock = registry_->lock();
  return cache_->trim(keep, lock);
}

VMM_INLINE std::optional<BufferInfo> AllocatorImpl::find(const void* pointer) const {
  const Lock lock = registry_->lock();
  const Block* block = registry_->find_buffer(pointer);
  if (block == nullptr) return std::nullopt;
  return BufferInfo{block->data, usable_size(*block), block->segment->tag().name};
}

VMM_INLINE Stats AllocatorImpl::stats(const Tags& tags) const {
  const Lock lock = registry_->lock();
  Stats total;
  if (tags.is_all()) {
    registry_->for_each_tag_with_memory([&](const Tag& tag) { total += tag.stats(); });
  } else {
    for (const Tag* tag : registry_->find_tags(tags)) total += tag->stats();
  }
  return total;
}

VMM_INLINE std::vector<std::string> AllocatorImpl::tags() const {
  const Lock lock = registry_->lock();
  std::vector<std::string> names;
  for (const auto& [name, tag] : registry_->tags()) {
    if (!tag.is_to_be_removed || tag.has_had_buffer) names.push_back(name);
  }
  return names;
}

VMM_INLINE std::string AllocatorImpl::to_json() const {
  const Lock lock = registry_->lock();
  return json_of(*registry_);
}

VMM_INLINE void AllocatorImpl::set_limit(std::string_view tag, std::size_t bytes) {
  const Lock lock = registry_->lock();
  registry_->tag(tag).accounts.resident->set_limit(bytes);
}

VMM_INLINE void AllocatorImpl::remove_tag(std::string_view tag) {
  const CaptureExclusions no_captures = exclude_captures(tag);
  TagLock tag_lock{shared_from_this(), tag};
  tag_lock.quiesce();
  for (const LockedTag& locked : tag_lock.tags()) {
    if (locked.has_extension()) {
      fail(Cause::invalid_state, "remove_tag: " + quoted_tag(tag) +
                                     " has state in an arena, so call this on the PausableArena");
    }
    locked.free_everything();
    locked.remove();
  }
}

VMM_INLINE void AllocatorImpl::set_margin(std::size_t bytes) { margin_->set(bytes); }

VMM_INLINE std::size_t AllocatorImpl::margin() const { return margin_->bytes(); }

VMM_INLINE void AllocatorImpl::set_max_cached_bytes(std::size_t bytes) {
  Lock lock = registry_->lock();
  cache_->trim(bytes, lock);
  cache_->set_max_bytes(bytes);
}

VMM_INLINE void AllocatorImpl::set_properties(std::string_view tag, MemoryProperties properties) {
  if (properties.location != Location::device) {
    fail(Cause::invalid_argument, "set_properties: a tag has no location: offload it instead");
  }
  add_tag(tag);
  TagLock tag_lock{shared_from_this(), tag};
  tag_lock.quiesce();
  const Lock lock = registry_->lock();
  Tag& owner = registry_->tag(tag);
  if (properties != owner.properties && !owner.segments.empty()) {
    fail(Cause::invalid_state, "set_properties: " + quoted_tag(tag) + " has memory already");
  }
  owner.properties = properties;
}

VMM_INLINE void AllocatorImpl::set_access(std::string_view tag, const AnyDevice& peer,
                                          Access access) {
  if (peer == device_) {
    fail(Cause::invalid_argument, "set_access: the allocator's own device is no peer");
  }
  const CaptureExclusions no_captures = exclude_captures(tag);
  add_tag(tag);
  TagLock tag_lock{shared_from_this(), tag};
  tag_lock.quiesce();
  for (const LockedTag& locked : tag_lock.tags()) locked.set_access(peer, access);
}

VMM_INLINE ExportedBuffer AllocatorImpl::export_buffer(const void* data) {
  Lock lock = registry_->lock();
  const Block& before_waiting = registry_->buffer({const_cast<void*>(data)}, "export");
  const BufferId id{before_waiting.data, before_waiting.serial};
  Tag& tag = before_waiting.segment->tag();
  registry_->wait_until_open(tag, lock);
  const Block& block = registry_->buffer(id, "export");  // It may have been freed meanwhile.
  const std::shared_ptr<Segment> segment = block.segment->shared_from_this();

  const auto refuse = [&](const std::string& reason) {
    fail(Cause::invalid_state, "export: " + quoted_tag(tag.name) + reason);
  };
  if (&segment->tag() != &tag) refuse(" has lost the buffer to another tag");
  if (tag.access() == Access::none) refuse(std::string(" is ") + tag.state_name());
  if (!tag.properties.shareable) refuse(" is not shareable");
  if (segment->kind != Segment::Kind::fixed) refuse("'s buffer is growable");
  if (divide_up(block.size, segment->chunk_size) > ShareHeader::most_chunks) {
    refuse("'s buffer has too many chunks: give it a larger chunk_size");
  }

  ExportedBuffer exported;
  exported.header_.size = block.requested;
  exported.header_.mapped = block.size;
  exported.header_.chunk_size = segment->chunk_size;
  exported.token_ = segment->exports.make_token();
  const TagPin pin{*registry_, tag};
  const Unlocked unlocked{lock};
  exported.chunks_ = segment->region.export_chunks();
  return exported;
}

VMM_INLINE void AllocatorImpl::add_tag(std::string_view tag) {
  const Lock lock = registry_->lock();
  registry_->tag(tag);
}

VMM_INLINE void AllocatorImpl::require_known(std::span<const AllocatorImpl* const> allocators,
                                             const Tags& tags, const char* operation) {
  for (const std::string& name : tags.names()) {
    const auto knows_it = [&](const AllocatorImpl* allocator) {
      const Lock lock = allocator->registry_->lock();
      return allocator->registry_->find_tag(name) != nullptr;
    };
    if (std::ranges::any_of(allocators, knows_it)) continue;
    std::set<std::string> known;
    for (const AllocatorImpl* allocator : allocators) {
      for (std::string& tag : allocator->tags()) known.insert(std::move(tag));
    }
    fail_unknown_tag(name, known, operation);
  }
}

VMM_INLINE void AllocatorImpl::extend_tag(std::string_view tag,
                                          std::shared_ptr<TagExtension> extension) {
  const Lock lock = registry_->lock();
  registry_->tag(tag).extension = std::move(extension);
}

VMM_INLINE BufferLocation AllocatorImpl::locate(const void* data, std::size_t size,
                                                const char* operation) const {
  const Lock lock = registry_->lock();
  return location_of(registry_->buffer_holding(data, size, operation));
}

VMM_INLINE void AllocatorImpl::update_buffer(
    const void* data, std::size_t size, const char* operation,
    const std::function<void(const BufferLocation&)>& update) {
  Lock lock = registry_->lock();
  const Block& block = registry_->buffer_holding(data, size, operation);
  const BufferId id{block.data, block.serial};
  registry_->require_writable(block.segment->tag(), lock);
  update(location_of(registry_->buffer(id, operation)));  // It may have been freed meanwhile.
}

VMM_INLINE bool AllocatorImpl::is_writable(const void* pointer) const {
  const Lock lock = registry_->lock();
  const Block* block = registry_->find_buffer(pointer);
  if (block == nullptr) return true;
  const Tag& tag = block->segment->tag();
  return !tag.quiesced && tag.access() == Access::read_write;
}

VMM_INLINE bool AllocatorImpl::is_exported(const Tags& tags) const {
  const Lock lock = registry_->lock();
  return std::ranges::any_of(registry_->find_tags(tags),
                             [](const Tag* tag) { return tag->find_exported_buffer() != nullptr; });
}

VMM_INLINE Room AllocatorImpl::room() const {
  const MemoryInfo info = device_.memory_info();
  const std::size_t margin = margin_->bytes();
  Room room{unlimited, excess(info.free, margin), excess(info.total, margin)};
  if (const Account* quota = registry_->accounts().resident.get()) {
    room.quota = quota->available();
    room.capacity = std::min(room.capacity, quota->capacity());
  }
  return room;
}

VMM_INLINE HostChunkPool& AllocatorImpl::host_chunks() const noexcept {
  return *registry_->accounts().host_chunks;
}

VMM_INLINE std::vector<std::string> AllocatorImpl::resident_tags() const {
  const Lock lock = registry_->lock();
  std::vector<std::string> names;
  registry_->for_each_resident_tag([&](const Tag& tag) {
    if (tag.resident_bytes() != 0) names.push_back(tag.name);
  });
  return names;
}

VMM_INLINE std::size_t AllocatorImpl::trim_by(std::size_t bytes) {
  std::size_t cached = 0;
  {
    const Lock lock = registry_->lock();
    registry_->for_each_resident_tag([&](const Tag& tag) { cached += tag.cached_bytes(); });
  }
  return trim(excess(cached, bytes));
}

VMM_INLINE bool AllocatorImpl::set_pressure_handler(
    const std::shared_ptr<const PressureHandler>& handler) {
  const Lock lock = registry_->lock();
  if (!pressure_handler_.expired()) return false;
  pressure_handler_ = handler;
  return true;
}

VMM_INLINE void AllocatorImpl::set_copy_check(const std::shared_ptr<const CopyCheck>& check) {
  const Lock lock = registry_->lock();
  copy_check_ = check;
}

}  // namespace vmm::detail
