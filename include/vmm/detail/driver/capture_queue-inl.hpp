#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/driver/capture_queue.hpp"  // NOLINT(misc-header-include-cycle)

namespace vmm::detail {

VMM_INLINE std::shared_ptr<CaptureQueue> CaptureQueue::create() {
  return make_process_local<CaptureQueue>();
}

VMM_INLINE bool CaptureQueue::is_this_thread_capturing() const {
  const std::unique_lock lock = lock_or_fail();
  return has_active_of_this_thread(true);
}

VMM_INLINE CaptureQueue::Place CaptureQueue::join(Kind kind) {
  const std::unique_lock lock = lock_or_fail();
  if (kind != Kind::capture && has_active_of_this_thread(true)) {
    fail(Cause::invalid_state, "cannot wait for the device: this thread is capturing a graph");
  }
  return add({kind});
}

VMM_INLINE CaptureQueue::Place CaptureQueue::enter(Kind kind) {
  Place place = join(kind);
  place.wait();
  return place;
}

VMM_INLINE std::optional<CaptureQueue::Place> CaptureQueue::try_exclude() {
  const std::unique_lock lock = lock_or_fail();
  if (is_capture_in_the_way()) return std::nullopt;
  return add({Kind::call, true});
}

VMM_INLINE std::unique_lock<std::mutex> CaptureQueue::lock_or_fail() const {
  if (is_inherited()) {
    fail(Cause::invalid_state, "a capture gate cannot be used in a forked child");
  }
  return std::unique_lock{mutex_};
}

VMM_INLINE CaptureQueue::Place CaptureQueue::add(Entry entry) {
  return {shared_from_this(), entries_.insert(entries_.end(), entry)};
}

inline bool CaptureQueue::has_active_of_this_thread(bool captures) const noexcept {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.is_active && entry.is_capture() == captures &&
           entry.thread == std::this_thread::get_id();
  });
}

inline bool CaptureQueue::may_this_thread_be_awaited() const noexcept {
  return awaited_calls_of_this_thread != 0 || has_active_of_this_thread(false) ||
         has_active_of_this_thread(true);
}

inline bool CaptureQueue::has_active_capture() const noexcept {
  return std::ranges::any_of(entries_,
                             [](const Entry& e) { return e.is_capture() && e.is_active; });
}

VMM_INLINE bool CaptureQueue::is_capture_in_the_way() const noexcept {
  return has_active_capture() ||
         (std::ranges::any_of(entries_, &Entry::is_capture) && !may_this_thread_be_awaited());
}

/// Whether another thread's innermost exclusion is a wait.
inline bool CaptureQueue::is_another_thread_waiting_for_device() const noexcept {
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->kind != Kind::wait || !entry->is_active) continue;
    if (entry->thread == std::this_thread::get_id()) continue;
    const auto is_inside = [&](const Entry& other) { return other.thread == entry->thread; };
    if (std::none_of(std::next(entry), entries_.end(), is_inside)) return true;
  }
  return false;
}

inline bool CaptureQueue::is_turn(Entries::const_iterator entry) const noexcept {
  const auto is_other_kind = [&](const Entry& e) { return e.is_capture() != entry->is_capture(); };
  const bool is_first = std::none_of(entries_.begin(), entry, is_other_kind);
  if (!entry->is_capture()) {
    return !has_active_capture() &&
           (is_first || may_this_thread_be_awaited() || Clock::now() >= entry->arrival + patience);
  }
  if (may_this_thread_be_awaited()) return !is_another_thread_waiting_for_device();
  return is_first && std::ranges::none_of(entries_, [&](const Entry& other) {
           return other.is_active && is_other_kind(other);
         });
}

VMM_INLINE bool CaptureQueue::activate(Entries::iterator entry, Clock::time_point deadline) {
  std::unique_lock lock{mutex_};
  while (!entry->is_active && !is_turn(entry)) {
    const Clock::duration left = deadline - Clock::now();
    if (left <= Clock::duration::zero()) return false;
    changed_.wait_for(lock, std::min<Clock::duration>(left, patience));
  }
  if (!std::exchange(entry->is_active, true)) changed_.notify_all();
  return true;
}

VMM_INLINE void CaptureQueue::leave(Entries::iterator entry) noexcept {
  std::unique_lock lock{mutex_};
  if (entry->is_capture()) {
    *entry = {Kind::call};
    if (!postponed_.empty() && !has_active_capture()) {
      entry->is_active = true;
      std::list<std::function<void()>> tasks = std::exchange(postponed_, {});
      lock.unlock();
      for (; !tasks.empty(); tasks.pop_front()) tasks.front()();
      lock.lock();
    }
  }
  entries_.erase(entry);
  changed_.notify_all();
}

}  // namespace vmm::detail
