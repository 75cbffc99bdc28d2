#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "vmm/detail/allocator/heap.hpp"
#include "vmm/detail/allocator/segment.hpp"
#include "vmm/detail/allocator/tag_extension.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/stats.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// A tag's memory. The registry's lock guards it.
struct Tag {
  Tag(std::string_view text, const AnyDevice& device, const Accounts& of_allocator)
      : name(text),
        accounts{std::make_shared<Account>(unlimited, of_allocator.resident,
                                           "the limit on " + quoted_tag(text)),
                 std::make_shared<Account>(unlimited, nullptr, ""),
                 of_allocator.margin,
                 std::make_shared<Account>(unlimited, nullptr, ""),
                 of_allocator.host_chunks,
                 std::make_shared<std::atomic<bool>>(false)},
        access_list(device) {}

  [[nodiscard]] Access access() const noexcept {
    return extension ? extension->access() : Access::read_write;
  }
  [[nodiscard]] const char* state_name() const noexcept {
    return extension ? extension->state_name() : "resident";
  }

  [[nodiscard]] bool may_overflow() const noexcept { return *accounts.may_overflow; }

  [[nodiscard]] std::size_t resident_bytes() const { return accounts.resident->used(); }
  [[nodiscard]] std::size_t offloaded_bytes() const { return accounts.offloaded->used(); }
  /// All the memory that work may be using.
  [[nodiscard]] std::size_t physical_bytes() const { return resident_bytes() + offloaded_bytes(); }
  [[nodiscard]] std::size_t evicted_bytes() const {
    return excess(accounts.committed->used(), physical_bytes());
  }
  [[nodiscard]] std::size_t cached_bytes() const {
    if (access() == Access::none) return 0;
    return heap.free_bytes() + bytes_of_cached_segments([](const Block&) { return true; });
  }

  /// The memory that would go back with those of `cached_segments` that `test` accepts.
  template <class Test>
  [[nodiscard]] std::size_t bytes_of_cached_segments(Test test) const {
    std::size_t bytes = 0;
    std::vector<const RegionImpl*> may_alias;
    for (const Block* block = cached_segments.front(); block != nullptr; block = block->next) {
      if (!test(*block)) continue;
      if (has_aliases && block->segment->kind == Segment::Kind::growable) {
        may_alias.push_back(&block->segment->region);
      } else {
        bytes += committed_size(*block);
      }
    }
    return may_alias.empty() ? bytes : bytes + RegionImpl::exclusive_bytes(may_alias);
  }

  /// A buffer that some process has an export or an import of; null if there is none.
  [[nodiscard]] const void* find_exported_buffer() const {
    if (!properties.shareable) return nullptr;
    for (const auto& [address, segment] : segments) {
      if (segment->exports.is_exported()) return segment->data;
    }
    return nullptr;
  }

  /// Keeps a block that is not live from everybody, until `release_held`.
  void hold(Block& block) noexcept {
    block.state = Block::State::held;
    held.push(block);
    counters.held_bytes += block.requested;
  }

  /// The same, but only until the device can be waited for.
  void postpone(Block& block) noexcept {
    block.state = Block::State::held;
    postponed.push(block);
    counters.held_bytes += block.requested;
  }

  [[nodiscard]] Stats stats() const {
    Stats all = counters;
    all.resident_bytes = resident_bytes();
    all.offloaded_bytes = offloaded_bytes();
    // At other times the two accounts differ only for a moment, while a chunk is being committed.
    all.paused_bytes = quiesced || access() == Access::none ? evicted_bytes() : 0;
    all.cached_bytes = cached_bytes();
    all.pending_bytes =
        heap.pending_bytes() +
        excess(bytes_of_cached_segments([](const Block&) { return true; }),
               bytes_of_cached_segments([](const Block& b) { return !b.fence.is_pending(); }));
    if (extension) extension->add_counters(all);
    return all;
  }

  /// Makes a tag that has no segments as good as new.
  void reset(const AnyDevice& device) {
    access_list = AccessList{device};
    accounts.resident->set_limit(unlimited);
    *accounts.may_overflow = false;
    properties = {};
    extension.reset();
    peak_live_bytes = 0;
    has_had_buffer = false;
    has_aliases = false;
  }

  const std::string name;
  const Accounts accounts;
  MemoryProperties properties;
  AccessList access_list;
  std::shared_ptr<TagExtension> extension;

  Stats counters;  ///< Those that `stats` does not work out.
  std::size_t peak_live_bytes = 0;
  bool has_had_buffer = false;
  bool has_aliases = false;       ///< `alias` has been called in it.
  std::uint64_t last_search = 0;  ///< The last call of `Registry::find_tags` that found it.

  std::map<std::uintptr_t, std::shared_ptr<Segment>> segments;  ///< By address.
  Heap heap;
  std::size_t heap_addresses = 0;
  BlockList cached_segments;  ///< Freed buffers with a segment of their own, still committed.
  BlockList held;
  BlockList postponed;  ///< Freed with no stream when the device could not be waited for.
  BlockList deferred;   ///< Freed while the tag was quiesced.

  // See `TagLock` and `TagPin`.
  bool locked = false;
  bool quiesced = false;
  bool is_in_operation = false;   ///< It is locked by a pause, a resume or a swap.
  bool is_to_be_removed = false;  ///< When it is unlocked.
  std::thread::id lock_owner;
  int lock_waiters = 0;
  std::uint64_t tickets_issued = 0;
  std::uint64_t tickets_served = 0;
  int waiters = 0;  ///< Calls that wait for it to be no longer quiesced.
  int pins = 0;
};

}  // namespace vmm::detail
