#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/block_table.hpp"
#include "vmm/detail/allocator/tag.hpp"
#include "vmm/detail/base/mutex.hpp"

namespace vmm::detail {

/// An allocator's tags, segments and live buffers, under one lock that is never held across a
/// driver call. The functions that do not take the lock need it held.
class Registry {
 public:
  Registry(const AnyDevice& device, Accounts accounts)
      : device_(device), accounts_(std::move(accounts)) {}

  [[nodiscard]] const AnyDevice& device() const noexcept { return device_; }
  [[nodiscard]] const Accounts& accounts() const noexcept { return accounts_; }

  // The lock.

  [[nodiscard]] Lock lock() {
    check_usable(device_);
    if (!mutex_.try_lock()) lock_contended();
    return {mutex_, std::adopt_lock};
  }

  /// For ending what this process has begun, which must work during exit too.
  [[nodiscard]] Lock lock_to_clean_up() noexcept { return Lock{mutex_}; }

  template <class Predicate>
  void wait(Lock& lock, Predicate until) {
    lock.mutex()->wait(changed_, until);
  }
  void notify() noexcept { changed_.notify_all(); }

  // Tags. A reference to one outlasts the lock if the caller has pinned it, locked it or waits for
  // it, or if it has a segment.

  [[nodiscard]] const auto& tags() const noexcept { return tags_; }

  /// Adds the tag if it is new.
  Tag& tag(std::string_view name) {
    if (last_tag_ == nullptr || last_tag_->name != name) last_tag_ = &find_or_add(name);
    return *last_tag_;
  }

  /// Null if it is unknown.
  [[nodiscard]] Tag* find_tag(std::string_view name) {
    const auto known = tags_.find(name);
    return known != tags_.end() ? &known->second : nullptr;
  }

  /// For a tag that has been reset. If a call has asked for it or used it since, it stays, as a new
  /// one.
  void remove_unless_wanted(Tag& tag) noexcept {
    if (tag.waiters != 0 || tag.lock_waiters != 0 || tag.extension) return;
    if (tag.pins != 0 || tag.has_had_buffer || !tag.segments.empty()) return;
    if (last_tag_ == &tag) last_tag_ = nullptr;
    tags_.erase(tags_.find(std::string_view{tag.name}));
  }

  /// The tags that `wanted` names, in its order and each once. Unknown names are left out.
  [[nodiscard]] std::vector<Tag*> find_tags(const Tags& wanted) {
    std::vector<Tag*> found;
    if (wanted.is_all()) {
      found.reserve(tags_.size());
      for (auto& entry : tags_) found.push_back(&entry.second);
    }
    const std::uint64_t search = ++searches_;
    for (const std::string& name : wanted.names()) {
      Tag* tag = find_tag(name);
      if (tag != nullptr && std::exchange(tag->last_search, search) != search) found.push_back(tag);
    }
    return found;
  }

  /// Calls `visit(tag)` for each tag that has a segment. It must keep the lock.
  template <class Visit>
  void for_each_tag_with_memory(Visit visit) {
    for (const auto& entry : tags_with_memory_) visit(*entry.second);
    for (const auto& entry : emptied_tags_) visit(*entry.second);
  }

  /// The same, without the tags that a pause has emptied. It may give up the lock.
  template <class Visit>
  void for_each_resident_tag(Visit visit) {
    for (auto entry = tags_with_memory_.begin(); entry != tags_with_memory_.end();) {
      Tag& tag = *entry->second;
      visit(tag);
      entry = tags_with_memory_.upper_bound(tag.name);
    }
  }

  // A paused tag gets memory again only while it is locked.
  void on_locked(const Tag& tag) noexcept {
    tags_with_memory_.insert(emptied_tags_.extract(tag.name));
  }
  void on_unlocked(const Tag& tag) noexcept {
    if (tag.access() != Access::none || tag.physical_bytes() != 0) return;
    emptied_tags_.insert(tags_with_memory_.extract(tag.name));
  }

  /// Waits until the tag is not quiesced.
  void wait_until_open(Tag& tag, Lock& lock) {
    if (tag.quiesced) wait_for_reopening(tag, lock);
  }

  /// The same, and then throws unless the tag can take more memory.
  void require_writable(Tag& tag, Lock& lock) {
    wait_until_open(tag, lock);
    if (tag.access() != Access::read_write) fail_not_writable(tag);
  }

  /// Throws if the calling thread holds the tag's `TagLock`, and so would wait for itself.
  static void refuse_reentry(const Tag& tag) {
    if (tag.locked && tag.lock_owner == std::this_thread::get_id()) {
      fail(Cause::invalid_state,
           quoted_tag(tag.name) + " is busy with the call that this callback is part of");
    }
  }

  // Segments.

  /// Reserves a segment with nothing committed, and gives up the lock meanwhile. The tag is pinned.
  Segment& add_segment(Tag& tag, Segment::Kind kind, std::size_t size, std::size_t chunk_size,
                       Lock& lock) {
    const AccessList access = tag.access_list;
    const MemoryProperties properties = tag.properties;
    std::shared_ptr<Segment> segment;
    {
      const Unlocked unlocked{lock};
      segment = std::make_shared<Segment>(tag, kind, device_, size, chunk_size, properties,
                                          tag.accounts, access);
    }
    try {
      tag.segments.emplace(address_of(segment->data), segment);
      segments_.emplace(address_of(segment->data), segment.get());
      tags_with_memory_.emplace(tag.name, &tag);
      if (kind == Segment::Kind::heap) tag.heap.add(*segment);
    } catch (...) {
      unlink(*segment);
      throw;
    }
    if (kind == Segment::Kind::heap) tag.heap_addresses += segment->region.size();
    tag.counters.reserved_bytes += segment->region.size();
    return *segment;
  }

  /// Gives up the lock while the segment is destroyed. A heap segment has left its heap.
  void remove_segment(Segment& segment, Lock& lock) noexcept {
    Tag& tag = segment.tag();
    if (segment.kind == Segment::Kind::heap) tag.heap_addresses -= segment.region.size();
    tag.counters.reserved_bytes -= segment.region.size();
    if (tag.extension) tag.extension->on_segment_removed(segment.data);
    std::shared_ptr<Segment> owner = segment.shared_from_this();
    unlink(segment);
    const Unlocked unlocked{lock};
    owner.reset();
  }

  /// Hands a fixed segment with a live buffer to another tag, whose limit it must fit.
  void move_segment(Segment& segment, Tag& to) {
    Tag& from = segment.tag();
    const bool is_first = tags_with_memory_.emplace(to.name, &to).second;
    try {
      segment.region.move_charges(to.accounts);
    } catch (...) {
      if (is_first) tags_with_memory_.erase(to.name);
      throw;
    }
    Block& block = segment.only_block;
    uncount_buffer(block);
    from.counters.reserved_bytes -= segment.region.size();
    to.segments.insert(from.segments.extract(address_of(segment.data)));
    if (from.segments.empty()) tags_with_memory_.erase(from.name);
    segment.owner = &to;
    to.counters.reserved_bytes += segment.region.size();
    count_buffer(block);
  }

  // Buffers.

  /// After this, the next `add_buffer` cannot fail.
  void reserve_buffer() { buffers_.reserve_one(); }

  void add_buffer(Block& block, std::size_t requested) noexcept {
    block.state = Block::State::live;
    block.requested = requested;
    block.serial = ++last_serial_;
    buffers_.insert(block);
    count_buffer(block);
  }

  void remove_buffer(Block& block) noexcept {
    block.state = Block::State::freeing;
    buffers_.erase(block);
    uncount_buffer(block);
  }

  /// Throws if there is no such buffer.
  Block& buffer(BufferId id, const char* operation) {
    Block* block = buffers_.find(id.data);
    if (block != nullptr && block->state == Block::State::live &&
        (id.serial == 0 || id.serial == block->serial)) {
      return *block;
    }
    fail_not_a_buffer(id.data, operation);
  }

  /// The buffer that holds all `size` bytes at `data`. Throws if there is none.
  Block& buffer_holding(const void* data, std::size_t size, const char* operation) {
    Block* block = find_buffer(data);
    if (block == nullptr) {
      fail(Cause::invalid_argument, operation + (": " + format_address(data)) +
                                        " is not in a live buffer of this allocator");
    }
    check_within(address_of(data) - address_of(block->data), size, usable_size(*block), operation);
    return *block;
  }

  /// The buffer that `pointer` points into, or null.
  [[nodiscard]] Block* find_buffer(const void* pointer) {
    const std::uintptr_t address = address_of(pointer);
    const auto after = segments_.upper_bound(address);
    if (after == segments_.begin()) return nullptr;
    const auto& [base, segment] = *std::prev(after);
    if (address - base >= segment->region.size()) return nullptr;
    Block* block = block_before(*segment, address - base);
    while (range_of(*block).end <= address - base) block = block->after;
    const bool live = block->state == Block::State::live;
    return live && address - address_of(block->data) < usable_size(*block) ? block : nullptr;
  }

 private:
  static void count_buffer(const Block& block) noexcept {
    Tag& tag = block.segment->tag();
    tag.has_had_buffer = true;
    tag.counters.live_bytes += block.requested;
    ++tag.counters.live_buffers;
    tag.peak_live_bytes = std::max(tag.peak_live_bytes, tag.counters.live_bytes);
  }

  static void uncount_buffer(const Block& block) noexcept {
    Stats& counters = block.segment->tag().counters;
    counters.live_bytes -= block.requested;
    --counters.live_buffers;
  }

  /// Sleeping takes longer than the lock is held. Spinning without a pause is no better: it moves
  /// the registry to another core's cache for every call. So the pause doubles with each attempt.
  [[gnu::noinline]] void lock_contended() {
    using Clock = std::chrono::steady_clock;
    for (std::chrono::microseconds delay{1}; delay.count() <= 64; delay *= 2) {
      for (const Clock::time_point until = Clock::now() + delay; Clock::now() < until;) continue;
      if (mutex_.try_lock()) return;
    }
    mutex_.lock();
  }

  [[gnu::noinline]] void wait_for_reopening(Tag& tag, Lock& lock) {
    refuse_reentry(tag);
    ++tag.waiters;
    wait(lock, [&] { return !tag.quiesced; });
    if (--tag.waiters == 0) notify();
  }

  [[gnu::noinline]] Tag& find_or_add(std::string_view name) {
    if (Tag* known = find_tag(name)) return *known;
    return tags_.try_emplace(std::string(name), name, device_, accounts_).first->second;
  }

  void unlink(const Segment& segment) noexcept {
    Tag& tag = segment.tag();
    segments_.erase(address_of(segment.data));
    tag.segments.erase(address_of(segment.data));
    if (!tag.segments.empty()) return;
    tags_with_memory_.erase(tag.name);
    emptied_tags_.erase(tag.name);
  }

  [[noreturn, gnu::noinline]] static void fail_not_writable(const Tag& tag) {
    fail(Cause::invalid_state, quoted_tag(tag.name) + " is " + tag.state_name());
  }

  [[noreturn, gnu::noinline]] void fail_not_a_buffer(const void* data, const char* operation) {
    const bool inside = buffers_.find(data) == nullptr && find_buffer(data) != nullptr;
    fail(Cause::invalid_argument,
         operation + (": " + format_address(data)) +
             (inside ? " lies inside a buffer, not at its start"
                     : " is not a live buffer: it was freed already, or is not this allocator's"));
  }

  /// A block that starts at or before `offset`. Only segments of small blocks have long lists, and
  /// in those a live block starts within a page.
  Block* block_before(const Segment& segment, std::size_t offset) const noexcept {
    if (range_of(*segment.first).end > offset) return segment.first;
    const std::size_t floor = excess(offset, device_.granularity());
    for (offset = round_down(offset, buffer_alignment); offset > floor;
         offset -= buffer_alignment) {
      if (Block* block = buffers_.find(segment.data + offset)) return block;
    }
    return segment.first;
  }

  const AnyDevice device_;
  const Accounts accounts_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Tag, std::less<>> tags_;
  Tag* last_tag_ = nullptr;
  std::uint64_t searches_ = 0;  // Calls of `find_tags`.
  // With these three, tags that have no memory cost an allocation or a lookup nothing.
  std::map<std::string_view, Tag*> tags_with_memory_;
  std::map<std::string_view, Tag*> emptied_tags_;  // Paused, with segments but no memory.
  std::map<std::uintptr_t, Segment*> segments_;
  BlockTable buffers_;
  std::uint64_t last_serial_ = 0;
};

/// Makes `TagLock::quiesce` wait, for a call that changes the tag's memory with the registry
/// unlocked. It is made and destroyed under the lock.
class TagPin {
 public:
  TagPin(Registry& registry, Tag& tag) noexcept : registry_(registry), tag_(tag) { ++tag_.pins; }
  TagPin(const TagPin&) = delete;
  TagPin& operator=(const TagPin&) = delete;
  ~TagPin() {
    if (--tag_.pins == 0 && tag_.quiesced) registry_.notify();
  }

 private:
  Registry& registry_;
  Tag& tag_;
};

}  // namespace vmm::detail
