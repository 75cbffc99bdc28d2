#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/allocator/locked_tag.hpp"
#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/region/margin.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// The sole right to change the state of some tags. No mutex is held meanwhile, so other tags and
/// `stats` go on, and users' callbacks can run.
///
/// A locked tag still allocates and frees. Once it is also *quiesced*, its segments and blocks do
/// not change: allocations wait, and frees are deferred.
class TagLock {
 public:
  /// What to do about a tag that another call has locked, or waits to lock.
  enum class IfBusy { wait, leave_out };

  /// Locks all the tags at once, so two locks never wait for each other, and in the order of
  /// arrival. Unknown names are left out.
  TagLock(std::shared_ptr<AllocatorImpl> allocator, const Tags& wanted,
          IfBusy if_busy = IfBusy::wait)
      : allocator_(std::move(allocator)) {
    Lock lock = registry().lock();
    const std::vector<Tag*> found = registry().find_tags(wanted);
    tags_.reserve(found.size());
    for (Tag* tag : found) {
      if (if_busy == IfBusy::leave_out && (tag->locked || tag->lock_waiters != 0)) continue;
      Registry::refuse_reentry(*tag);
      tags_.push_back(LockedTag{*allocator_, *tag});
    }
    if (if_busy == IfBusy::wait) wait_for_turn(found, lock);
    for (const LockedTag& locked : tags_) {
      locked.tag_->locked = true;
      registry().on_locked(*locked.tag_);
    }
    set_owner(std::this_thread::get_id());
  }

  TagLock(const TagLock&) = delete;
  TagLock& operator=(const TagLock&) = delete;

  ~TagLock() {
    Lock lock = registry().lock_to_clean_up();
    reopen(lock);
    set_owner({});
    for (const LockedTag& locked : tags_) {
      Tag& tag = *locked.tag_;
      tag.locked = false;
      tag.is_in_operation = false;
      registry().on_unlocked(tag);
      if (std::exchange(tag.is_to_be_removed, false)) registry().remove_unless_wanted(tag);
    }
    registry().notify();
  }

  /// Whether this thread has a lock, as it does in a callback of a call that holds one.
  [[nodiscard]] static bool is_held_by_this_thread() noexcept {
    return awaited_calls_of_this_thread != 0;
  }

  /// In the order in which they were named.
  [[nodiscard]] const std::vector<LockedTag>& tags() const noexcept { return tags_; }

  /// For a pause, a resume or a swap. Copies in other calls' callbacks then do not wait for it.
  void mark_as_operation() {
    const Lock lock = registry().lock();
    for (const LockedTag& locked : tags_) locked.tag_->is_in_operation = true;
  }

  // To pass the lock to another thread, the old one calls `detach` and the new one `attach`.
  void detach() {
    const Lock lock = registry().lock();
    set_owner({});
  }
  void attach() {
    const Lock lock = registry().lock();
    set_owner(std::this_thread::get_id());
  }

  /// Waits for the calls that are changing the memory of `some` of the tags, and holds back others.
  void quiesce(std::span<const LockedTag> some) {
    Lock lock = registry().lock();
    for (const LockedTag& locked : some) {
      Tag& tag = *locked.tag_;
      // Calls that waited for the previous holder go first, or a series of holders would starve
      // them.
      registry().wait(lock, [&] { return tag.quiesced || tag.waiters == 0; });
      tag.quiesced = true;
    }
    for (const LockedTag& locked : some) {
      registry().wait(lock, [&] { return locked.tag_->pins == 0; });
    }
  }
  void quiesce() { quiesce(tags_); }

  /// Undoes `quiesce`, and carries out the deferred frees.
  void reopen() noexcept {
    Lock lock = registry().lock_to_clean_up();
    reopen(lock);
  }

  /// Throws unless the evicted memory of `some` of the tags would fit their limits and the device,
  /// after the cache has made what room it can. It keeps no memory.
  void check_room_to_restore(std::span<const LockedTag> some) {
    Lock lock = registry().lock();
    allocator_->cache_->retry_when_full(nullptr, lock, [&] {
      const Unlocked unlocked{lock};
      std::vector<Charge> charges;
      charges.reserve(some.size());
      std::size_t total = 0;
      for (const LockedTag& locked : some) {
        const std::size_t bytes = locked.evicted_bytes();
        charges.emplace_back(locked.tag_->accounts.resident, bytes);
        total += bytes;
      }
      if (Margin& margin = *allocator_->margin_; margin.is_zero()) {
        check_device_has(registry().device(), total);
      } else {
        static_cast<void>(margin.claim(registry().device(), total));
      }
    });
  }

 private:
  [[nodiscard]] Registry& registry() const noexcept { return *allocator_->registry_; }

  /// Takes a ticket for each tag in one step, so all tags agree on which of two callers came first.
  /// A callback takes none: a caller ahead of it may be waiting for the lock that it runs under.
  void wait_for_turn(const std::vector<Tag*>& tags, Lock& lock) {
    std::vector<std::uint64_t> tickets(awaited_calls_of_this_thread == 0 ? tags.size() : 0);
    for (std::size_t i = 0; i < tickets.size(); ++i) tickets[i] = tags[i]->tickets_issued++;
    for (Tag* tag : tags) ++tag->lock_waiters;
    registry().wait(lock, [&] {
      for (std::size_t i = 0; i < tags.size(); ++i) {
        if (tags[i]->locked) return false;
        if (!tickets.empty() && tickets[i] != tags[i]->tickets_served) return false;
      }
      return true;
    });
    for (Tag* tag : tags) --tag->lock_waiters;
    for (std::size_t i = 0; i < tickets.size(); ++i) ++tags[i]->tickets_served;
  }

  /// `thread` is the calling one, or none.
  void set_owner(std::thread::id thread) noexcept {
    if (owner_ == std::this_thread::get_id()) --awaited_calls_of_this_thread;
    owner_ = thread;
    if (owner_ == std::this_thread::get_id()) ++awaited_calls_of_this_thread;
    for (const LockedTag& locked : tags_) locked.tag_->lock_owner = thread;
  }

  void reopen(Lock& lock) noexcept {
    for (const LockedTag& locked : tags_) locked.tag_->quiesced = false;
    registry().notify();
    for (const LockedTag& locked : tags_) allocator_->cache_->put_deferred(*locked.tag_, lock);
  }

  std::shared_ptr<AllocatorImpl> allocator_;
  std::vector<LockedTag> tags_;
  std::thread::id owner_;
};

}  // namespace vmm::detail
