#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <iterator>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "vmm/detail/base/process.hpp"
#include "vmm/detail/driver/leftovers.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// How many calls this thread is inside whose end other threads may be waiting for. Such a thread
/// goes to the front of a `CaptureQueue`, since those in it may be among the waiting ones.
inline thread_local int awaited_calls_of_this_thread = 0;

/// What a `CaptureGate` forwards to: one device's announced captures, and the exclusions that keep
/// them out. Any number of either can be active, but not both. They take turns in the order of
/// their arrival. Its mutex is held across nothing else.
class CaptureQueue : public std::enable_shared_from_this<CaptureQueue> {
 public:
  using Clock = std::chrono::steady_clock;

  enum class Kind {
    capture,
    call,  ///< An exclusion for a whole call, which waits for the device at some point.
    wait,  ///< An exclusion during which the device may be waited for at any moment.
  };

 private:
  struct Entry {
    Kind kind;
    bool is_active = false;
    std::thread::id thread = std::this_thread::get_id();
    Clock::time_point arrival = Clock::now();

    [[nodiscard]] bool is_capture() const noexcept { return kind == Kind::capture; }
  };
  using Entries = std::list<Entry>;

 public:
  /// Owns an entry, which may still be waiting for its turn. Any thread may destroy it.
  class Place {
   public:
    Place(Place&& other) noexcept = default;
    Place& operator=(Place&& other) noexcept {
      Place old{std::move(other)};
      std::swap(queue_, old.queue_);
      std::swap(entry_, old.entry_);
      return *this;
    }
    ~Place() {
      if (queue_ && !queue_->is_inherited()) queue_->leave(entry_);
    }

    /// Waits for its turn, at most that long. Returns whether it is active.
    bool wait_for(Clock::duration most) { return queue_->activate(entry_, Clock::now() + most); }
    void wait() { queue_->activate(entry_, Clock::time_point::max()); }

    /// For a call that goes on in another thread, or for now in none.
    void pass_to(std::thread::id thread) {
      const std::lock_guard lock{queue_->mutex_};
      entry_->thread = thread;
    }

   private:
    friend class CaptureQueue;

    Place(std::shared_ptr<CaptureQueue> queue, Entries::iterator entry) noexcept
        : queue_(std::move(queue)), entry_(entry) {}

    std::shared_ptr<CaptureQueue> queue_;
    Entries::iterator entry_;
  };

  /// Whether this is a forked child's copy, whose threads are gone. Nothing else works on one.
  [[nodiscard]] bool is_inherited() const noexcept { return !Process::is(process_); }

  /// What captures that were not announced have kept from being freed.
  [[nodiscard]] Leftovers& leftovers() noexcept { return leftovers_; }

  [[nodiscard]] bool is_this_thread_capturing() const {
    const std::unique_lock lock = lock_or_fail();
    return has_active_of_this_thread(true);
  }

  /// Does not wait. A capturing thread is refused an exclusion, which would wait for itself.
  [[nodiscard]] Place join(Kind kind) {
    const std::unique_lock lock = lock_or_fail();
    if (kind != Kind::capture && has_active_of_this_thread(true)) {
      fail(Cause::invalid_state, "cannot wait for the device: this thread is capturing a graph");
    }
    return add({kind});
  }

  /// An active place.
  [[nodiscard]] Place enter(Kind kind) {
    Place place = join(kind);
    place.wait();
    return place;
  }

  /// An active exclusion, unless that would mean waiting for a capture or overtaking one.
  [[nodiscard]] std::optional<Place> try_exclude() {
    const std::unique_lock lock = lock_or_fail();
    if (is_capture_in_the_way()) return std::nullopt;
    return add({Kind::call, true});
  }

  /// The same. If it gives none, the thread that ends the last capture will run `task`, under an
  /// exclusion. The task must not throw.
  template <class Task>
  [[nodiscard]] std::optional<Place> exclude_or_postpone(const Task& task) {
    const std::unique_lock lock = lock_or_fail();
    if (!is_capture_in_the_way()) return add({Kind::call, true});
    postponed_.emplace_back(task);
    return std::nullopt;
  }

 private:
  /// How long an exclusion stays behind a capture that waits for other exclusions. It cannot be
  /// for ever, since those may be waiting for its thread, as for a residency's.
  static constexpr std::chrono::seconds patience{1};

  [[nodiscard]] std::unique_lock<std::mutex> lock_or_fail() const {
    if (is_inherited()) {
      fail(Cause::invalid_state, "a capture gate cannot be used in a forked child");
    }
    return std::unique_lock{mutex_};
  }

  Place add(Entry entry) { return {shared_from_this(), entries_.insert(entries_.end(), entry)}; }

  [[nodiscard]] bool has_active_of_this_thread(bool captures) const noexcept {
    return std::ranges::any_of(entries_, [&](const Entry& entry) {
      return entry.is_active && entry.is_capture() == captures &&
             entry.thread == std::this_thread::get_id();
    });
  }

  [[nodiscard]] bool may_this_thread_be_awaited() const noexcept {
    return awaited_calls_of_this_thread != 0 || has_active_of_this_thread(false) ||
           has_active_of_this_thread(true);
  }

  [[nodiscard]] bool has_active_capture() const noexcept {
    return std::ranges::any_of(entries_,
                               [](const Entry& e) { return e.is_capture() && e.is_active; });
  }

  [[nodiscard]] bool is_capture_in_the_way() const noexcept {
    return has_active_capture() ||
           (std::ranges::any_of(entries_, &Entry::is_capture) && !may_this_thread_be_awaited());
  }

  /// Whether another thread's innermost exclusion is a wait.
  [[nodiscard]] bool is_another_thread_waiting_for_device() const noexcept {
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->kind != Kind::wait || !entry->is_active) continue;
      if (entry->thread == std::this_thread::get_id()) continue;
      const auto is_inside = [&](const Entry& other) { return other.thread == entry->thread; };
      if (std::none_of(std::next(entry), entries_.end(), is_inside)) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_turn(Entries::const_iterator entry) const noexcept {
    const auto is_other_kind = [&](const Entry& e) {
      return e.is_capture() != entry->is_capture();
    };
    const bool is_first = std::none_of(entries_.begin(), entry, is_other_kind);
    if (!entry->is_capture()) {
      return !has_active_capture() && (is_first || may_this_thread_be_awaited() ||
                                       Clock::now() >= entry->arrival + patience);
    }
    if (may_this_thread_be_awaited()) return !is_another_thread_waiting_for_device();
    return is_first && std::ranges::none_of(entries_, [&](const Entry& other) {
             return other.is_active && is_other_kind(other);
           });
  }

  bool activate(Entries::iterator entry, Clock::time_point deadline) {
    std::unique_lock lock{mutex_};
    while (!entry->is_active && !is_turn(entry)) {
      const Clock::duration left = deadline - Clock::now();
      if (left <= Clock::duration::zero()) return false;
      changed_.wait_for(lock, std::min<Clock::duration>(left, patience));
    }
    if (!std::exchange(entry->is_active, true)) changed_.notify_all();
    return true;
  }

  void leave(Entries::iterator entry) noexcept {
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

  const Process::Generation process_ = Process::generation();
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Entries entries_;  // In the order of their arrival.
  std::list<std::function<void()>> postponed_;
  Leftovers leftovers_;
};

}  // namespace vmm::detail
