#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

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

  [[nodiscard]] static std::shared_ptr<CaptureQueue> create();

  /// Whether this is a forked child's copy, whose threads are gone. Nothing else works on one.
  [[nodiscard]] bool is_inherited() const noexcept { return !Process::is(process_); }

  /// What captures that were not announced have kept from being freed.
  [[nodiscard]] Leftovers& leftovers() noexcept { return leftovers_; }

  [[nodiscard]] bool is_this_thread_capturing() const;

  /// Does not wait. A capturing thread is refused an exclusion, which would wait for itself.
  [[nodiscard]] Place join(Kind kind);

  /// An active place.
  [[nodiscard]] Place enter(Kind kind);

  /// An active exclusion, unless that would mean waiting for a capture or overtaking one.
  [[nodiscard]] std::optional<Place> try_exclude();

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

  [[nodiscard]] std::unique_lock<std::mutex> lock_or_fail() const;
  Place add(Entry entry);
  [[nodiscard]] bool has_active_of_this_thread(bool captures) const noexcept;
  [[nodiscard]] bool may_this_thread_be_awaited() const noexcept;
  [[nodiscard]] bool has_active_capture() const noexcept;
  [[nodiscard]] bool is_capture_in_the_way() const noexcept;
  [[nodiscard]] bool is_another_thread_waiting_for_device() const noexcept;
  [[nodiscard]] bool is_turn(Entries::const_iterator entry) const noexcept;
  bool activate(Entries::iterator entry, Clock::time_point deadline);
  void leave(Entries::iterator entry) noexcept;

  const Process::Generation process_ = Process::generation();
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Entries entries_;  // In the order of their arrival.
  std::list<std::function<void()>> postponed_;
  Leftovers leftovers_;
};

/// Keeps announced captures out on some devices.
using CaptureExclusions = std::vector<CaptureQueue::Place>;

}  // namespace vmm::detail

#ifndef VMM_COMPILED
#include "vmm/detail/driver/capture_queue-inl.hpp"
#endif
