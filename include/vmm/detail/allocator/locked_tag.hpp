#pragma once

#include <chrono>
#include <cstddef>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/allocator/registry.hpp"

namespace vmm::detail {

/// What the holder of a `TagLock` can do with one of its tags. It is valid while the lock is held.
class LockedTag {
 public:
  struct SegmentView {
    RegionImpl* region;
    bool is_growable;
  };

  /// A buffer whose contents may still be needed: one that is live, being freed or held.
  struct BufferView {
    std::size_t offset;       ///< In its segment.
    std::size_t size;         ///< What its user may touch.
    std::size_t padded_size;  ///< In a heap segment, up to the next block. Otherwise `size`.
  };

  [[nodiscard]] const std::string& name() const noexcept { return tag_->name; }
  [[nodiscard]] MemoryProperties properties() const noexcept { return tag_->properties; }
  [[nodiscard]] std::size_t resident_bytes() const { return tag_->resident_bytes(); }
  [[nodiscard]] std::size_t offloaded_bytes() const { return tag_->offloaded_bytes(); }
  [[nodiscard]] std::size_t physical_bytes() const { return tag_->physical_bytes(); }
  [[nodiscard]] std::size_t evicted_bytes() const { return tag_->evicted_bytes(); }

  [[nodiscard]] bool has_had_buffer() const {
    const Lock lock = registry().lock();
    return tag_->has_had_buffer;
  }

  [[nodiscard]] bool has_extension() const {
    const Lock lock = registry().lock();
    return tag_->extension != nullptr;
  }

  [[nodiscard]] Stats stats() const {
    const Lock lock = registry().lock();
    return tag_->stats();
  }

  /// Waits for all work on the devices that can reach the tag's memory. It does not wait for a
  /// capture, whose thread may be waiting for the tag: call `exclude_captures` before locking.
  void synchronize() const {
    const auto no_captures = tag_->access_list.try_exclude_captures();
    if (!no_captures) {
      fail(Cause::invalid_state, "cannot wait for the device: a graph capture is in progress");
    }
    tag_->access_list.synchronize();
  }

  // The rest need the tag to be quiesced.

  /// Whether allocations that do not fit are offloaded.
  void set_overflow(bool may_overflow) const noexcept {
    *tag_->accounts.may_overflow = may_overflow;
  }

  /// Heap segments first, and then the others as they were allocated.
  [[nodiscard]] std::vector<SegmentView> segments() const {
    std::vector<SegmentView> by_address;
    std::multimap<std::size_t, std::size_t> by_age;
    for (const auto& [address, segment] : tag_->segments) {
      by_age.emplace(std::size_t{segment->only_block.serial}, by_address.size());
      by_address.push_back({&segment->region, segment->kind == Segment::Kind::growable});
    }
    std::vector<SegmentView> views;
    for (const auto& [serial, index] : by_age) views.push_back(by_address[index]);
    return views;
  }

  /// Calls `visit(BufferView)` in the order of their addresses, under the allocator's lock.
  template <class Visit>
  void for_each_buffer(const RegionImpl& region, Visit visit) const {
    const Segment& segment = *tag_->segments.at(address_of(region.data()));
    const bool is_heap = segment.kind == Segment::Kind::heap;
    const Lock lock = registry().lock();
    for (const Block* block = segment.first; block != nullptr; block = block->after) {
      if (!block->is_occupied()) continue;
      const std::size_t size = usable_size(*block);
      visit(BufferView{range_of(*block).begin, size, is_heap ? block->size : size});
    }
  }

  /// Whether any chunk is committed at two addresses.
  [[nodiscard]] bool has_aliases() const {
    if (!tag_->has_aliases) return false;
    std::size_t addresses = 0;
    for (const auto& entry : tag_->segments) addresses += entry.second->region.committed_bytes();
    return addresses > tag_->accounts.committed->used();
  }

  /// A buffer that some process has an export or an import of; null if there is none. It first
  /// waits a little, for importers that are on their way out and for a sender's own copy.
  [[nodiscard]] const void* find_exported_buffer() const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{2};
    Lock lock = registry().lock();
    while (true) {
      const void* buffer = tag_->find_exported_buffer();
      if (buffer == nullptr || std::chrono::steady_clock::now() >= deadline) return buffer;
      const Unlocked unlocked{lock};
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }

  /// The same question for one segment, with no wait.
  [[nodiscard]] bool is_exported(const RegionImpl& region) const {
    const Lock lock = registry().lock();
    return tag_->segments.at(address_of(region.data()))->exports.is_exported();
  }

  /// Whether any of its buffers has been exported since the last call.
  [[nodiscard]] bool forget_exports() const {
    if (!tag_->properties.shareable) return false;
    const Lock lock = registry().lock();
    bool any = false;
    for (const auto& entry : tag_->segments) any = entry.second->exports.forget() || any;
    return any;
  }

  /// Hands the live buffer at `data` to another quiesced tag.
  void move_buffer(const void* data, const LockedTag& to) const {
    const Lock lock = registry().lock();
    Block& block = registry().buffer({const_cast<void*>(data)}, "move_buffer");
    if (block.segment->kind != Segment::Kind::fixed) {
      fail(Cause::invalid_argument,
           "move_buffer: only a buffer with pages of its own can move, and no growable one");
    }
    if (tag_->properties != to.tag_->properties || tag_->access_list != to.tag_->access_list) {
      fail(Cause::invalid_state, "move_buffer: " + quoted_tag(name()) + " and " +
                                     quoted_tag(to.name()) + " differ in properties or peers");
    }
    registry().move_segment(*block.segment, *to.tag_);
  }

  /// Gives back all cached memory, which can remove segments. The device must be idle.
  void trim_cache() const {
    Lock lock = registry().lock();
    allocator_->cache_->trim_all(*tag_, lock);
  }

  /// Gives back all memory and addresses of a tag that has no buffers, or throws if it has any.
  void free_everything() const {
    const auto refuse_if = [&](bool has_buffers, const char* kind) {
      if (has_buffers) fail(Cause::invalid_state, "remove_tag: " + quoted_tag(name()) + kind);
    };
    const Stats before = stats();
    refuse_if(before.live_buffers != 0, " has live buffers");
    refuse_if(before.held_bytes != 0, " has buffers that are held until release_held");
    if (physical_bytes() != 0) synchronize();
    trim_cache();
    refuse_if(stats().reserved_bytes != 0, " has buffers that are still being freed");
  }

  /// After `free_everything`: resets the tag, and has the allocator forget it when it is
  /// unlocked. It drops the allocator's share of the extension.
  void remove() const {
    const Lock lock = registry().lock();
    tag_->reset(registry().device());
    tag_->is_to_be_removed = true;
  }

  /// Returns `take_memory()`, for which the cache makes room on the device if need be.
  template <class TakeMemory>
  auto with_room_from_cache(TakeMemory take_memory) const {
    Lock lock = registry().lock();
    return allocator_->cache_->retry_when_full(tag_, lock, [&] {
      const Unlocked unlocked{lock};
      return take_memory();
    });
  }

  // These two wait for the device, since work that runs during the change faults. After a failure
  // the access is as it was, unless the rollback failed too.

  void set_access(const AnyDevice& peer, Access access) const {
    change_access(tag_->access_list.with(peer, access));
  }
  /// Lets no device do more than `limit`.
  void limit_access(Access limit) const { change_access(tag_->access_list.limited_to(limit)); }

  /// The same with no driver call: it holds for each segment from its next `reapply_access`.
  void limit_access_later(Access limit) const {
    AccessList access = tag_->access_list.limited_to(limit);
    const Lock lock = registry().lock_to_clean_up();
    tag_->access_list = std::move(access);
  }

  /// Also mends a segment after a failed rollback. No work may be using it.
  void reapply_access(RegionImpl& region) const { region.set_access(tag_->access_list); }

 private:
  friend class TagLock;

  LockedTag(AllocatorImpl& allocator, Tag& tag) noexcept : allocator_(&allocator), tag_(&tag) {}

  [[nodiscard]] Registry& registry() const noexcept { return *allocator_->registry_; }

  void change_access(AccessList access) const {
    if (physical_bytes() != 0) synchronize();
    auto segment = tag_->segments.begin();
    try {
      for (; segment != tag_->segments.end(); ++segment) segment->second->region.set_access(access);
    } catch (...) {
      while (segment != tag_->segments.begin()) {
        --segment;
        registry().device().quietly([&] { reapply_access(segment->second->region); });
      }
      throw;
    }
    const Lock lock = registry().lock_to_clean_up();
    tag_->access_list = std::move(access);
  }

  AllocatorImpl* allocator_;
  Tag* tag_;
};

}  // namespace vmm::detail
