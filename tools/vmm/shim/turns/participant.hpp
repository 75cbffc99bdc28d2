#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>

#include "common/registration.hpp"
#include "shim/change_counter.hpp"
#include "shim/turns/survey.hpp"

namespace vmm::run {

/// This process as one of those that take turns: its standing, which it keeps published, and its
/// one place in the queue. It is thread-safe.
class Participant {
 public:
  Participant(const Registration& registration, const std::deque<Device>& own_devices)
      : devices(own_devices), registration_(registration) {
    update([](policy::Standing& standing) {
      standing.minimum_stay = settings().minimum_stay;
      standing.stay_start = standing.last_use = now();
      standing.has_cache = true;
    });
  }

  [[nodiscard]] Status& status() const noexcept { return registration_.status(); }
  [[nodiscard]] const std::string& id() const noexcept { return registration_.id(); }
  [[nodiscard]] Survey survey() const { return {status(), id()}; }

  /// Without its memory.
  [[nodiscard]] policy::ProgramState state() const {
    const std::lock_guard lock{mutex_};
    return state_of(status(), id());
  }

  /// Returns what `change` does.
  template <class Change>
  std::invoke_result_t<Change, policy::Standing&> update(Change change) {
    const std::lock_guard lock{mutex_};
    const AtEnd publish{[&] { status().standing.store(standing_); }};
    return change(standing_);
  }

  /// What counts against its limits, on all devices.
  [[nodiscard]] std::uint64_t charged() const {
    std::uint64_t bytes = 0;
    for (const Device& device : devices) bytes += device.status().charged;
    return bytes;
  }

  /// What its caches held when it last emptied them to give room, and will probably hold again.
  [[nodiscard]] Demand cache_bytes() const {
    const std::lock_guard lock{mutex_};
    return cache_bytes_.empty() ? Demand(devices.size()) : cache_bytes_;
  }

  /// Filling them again takes about as long as emptying them has.
  void note_emptied_caches(Demand bytes, Duration taken) {
    update([&](policy::Standing& standing) {
      cache_bytes_ = std::move(bytes);
      standing.refill_cost = taken;
    });
  }

  /// Waiters also look by themselves, so a failure only delays them.
  void notify_waiters() const noexcept try {
    survey().notify_waiters();
  } catch (const std::bad_alloc&) {
    return;
  }

  /// Of the calls that lack memory at the same time, the one that lacks least stands in the queue
  /// for the process. A call in a signal handler replaces the one that it has interrupted. If the
  /// place is `call`'s, this passes the standing to `change`.
  template <class Change>
  bool take_place(const void* call, std::uint64_t bytes, Change change) {
    return update([&](policy::Standing& standing) {
      const bool is_smaller = bytes < place_.bytes && standing.phase != policy::Phase::taking;
      if (place_.call != nullptr && place_.thread != std::this_thread::get_id() && !is_smaller)
        return false;
      place_ = {call, std::this_thread::get_id(), bytes};
      change(standing);
      return true;
    });
  }

  /// The same, only if the place is `call`'s already.
  template <class Change>
  bool use_place(const void* call, Change change) {
    return update([&](policy::Standing& standing) {
      if (place_.call != call) return false;
      change(standing);
      return true;
    });
  }

  template <class Change>
  bool leave_place(const void* call, Change change) {
    const bool had_place = use_place(call, [&](policy::Standing& standing) {
      change(standing);
      place_ = {};
    });
    if (had_place) news.advance();
    return had_place;
  }

  const std::deque<Device>& devices;
  /// It advances when another process or thread has done something that may change the plan.
  ChangeCounter news;

 private:
  struct Place {
    const void* call = nullptr;
    std::thread::id thread;
    std::uint64_t bytes = 0;
  };

  const Registration& registration_;
  mutable std::mutex mutex_;
  policy::Standing standing_;
  Place place_;
  Demand cache_bytes_;
};

}  // namespace vmm::run
