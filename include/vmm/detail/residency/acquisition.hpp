#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/detail/residency/residency_impl.hpp"
#include "vmm/detail/residency/residency_state.hpp"

namespace vmm::detail {

/// A lease on a model that is awake, unless this thread has to wait behind the queue. 0 if none.
/// A capturing thread does not, since the front of the queue will wait for its capture.
inline std::uint64_t try_hit(ResidencyState& state, Model& model) {
  if (state.is_draining(model) && !state.is_drain_waiting_for_this_thread() &&
      !captures_of(state.device()).is_this_thread_capturing()) {
    return 0;
  }
  return state.try_lease_awake(model);
}

/// Throws if a wake is sure to fail: for its `order`, or because the model can never fit. It gives
/// up the lock meanwhile.
inline void check_wake(ResidencyState& state, ResidencyState::StateLock& lock,
                       std::string_view name, const std::vector<ByteRange>& order) {
  if (state.model(name).is_resident()) return;
  AllocatorImpl& allocator = state.allocator();
  const Room room = ResidencyState::unlocked(lock, [&] { return allocator.room(); });
  for (const ByteRange bytes : order) {
    if (bytes.data == nullptr || bytes.size == 0) continue;
    static_cast<void>(
        allocator.locate(bytes.data, bytes.size == whole_buffer ? 0 : bytes.size, "the order"));
  }
  const auto needed_bytes = [&](const Model& model) {
    const Stats stats = allocator.stats(model.tags);
    return excess(stats.resident_bytes, stats.cached_bytes) + stats.paused_bytes;
  };
  const Model& wanted = state.model(name);
  std::size_t capacity = room.capacity;
  for (const Model* other : state.models.pinned()) {
    if (other != &wanted && other->is_resident()) capacity = excess(capacity, needed_bytes(*other));
  }
  const std::size_t required =
      excess(needed_bytes(wanted),
             allocator.stats(state.tags_with(&TagOptions::overflow, wanted)).paused_bytes);
  if (required <= capacity) return;
  throw OutOfMemory(room.quota < room.device ? Resource::quota : Resource::device,
                    "acquire " + quoted_model(name) + ", even with no other but the pinned ones",
                    required, capacity);
}

/// One call that waits for a lease. It is made, run and destroyed under the lock.
class Acquisition {
 public:
  Acquisition(const std::shared_ptr<ResidencyState>& state, ResidencyState::StateLock& lock,
              Model& model, const AcquireOptions& options, Arrival arrival)
      : state_(state), lock_(lock), model_(model), options_(options), arrival_(arrival) {}
  Acquisition(const Acquisition&) = delete;
  Acquisition& operator=(const Acquisition&) = delete;
  ~Acquisition() {
    leave_wake();
    model_.counters.wait_seconds += (steady_now() - start_).count();
  }

  LeaseImpl run() {
    while (true) {
      if (!wake_) {
        wake_ = state_->request_wake(model_, options_.order);
        ++wake_->waiters;
        if (is_capturing_) overtake();
      }
      if (const std::uint64_t number = try_lease()) {
        ++(needed_wake_ || wake_->was_needed ? model_.counters.misses : model_.counters.hits);
        return {state_, model_, number, wake_->phase == Wake::Phase::mapped ? wake_ : nullptr};
      }
      if (wake_->phase == Wake::Phase::ended) {
        // A call on the arena has paused the model again.
        needed_wake_ = needed_wake_ || wake_->was_needed;
        leave_wake();
      } else if (is_capturing_ && wake_->phase == Wake::Phase::queued && wake_->is_blocked) {
        fail(Cause::invalid_state, "acquire " + quoted_model(model_.name) +
                                       ": another model must be evicted first, and this thread "
                                       "is capturing a graph");
      } else {
        wait();
      }
    }
  }

 private:
  /// Has the wake tried at once, whatever is ahead of it in the queue.
  void overtake() noexcept {
    wake_->may_overtake = true;
    wake_->is_blocked = false;
    state_->notify_scheduler();
  }

  std::uint64_t try_lease() {
    switch (wake_->phase) {
      case Wake::Phase::queued:
        if (!wake_->may_overtake && state_->is_drain_waiting_for_this_thread()) {
          wake_->may_overtake = true;
          state_->notify_scheduler();
        }
        return try_hit(*state_, model_);
      case Wake::Phase::running: return 0;
      case Wake::Phase::mapped:
        return arrival_ == Arrival::streamed ? try_lease_while_loading() : 0;
      case Wake::Phase::ended: break;
    }
    if (wake_->failure) std::rethrow_exception(wake_->failure);
    return state_->try_lease_awake(model_);
  }

  /// The phase lags behind the operation. Once that has unlocked the tags, a call on the arena may
  /// have paused them again.
  std::uint64_t try_lease_while_loading() {
    const std::uint64_t number = state_->try_add_lease(model_);
    if (number == 0 || wake_->operation->is_loading()) return number;
    model_.remove_lease(number);
    return 0;
  }

  void wait() {
    const Seconds left = options_.timeout - (steady_now() - start_);
    if (left <= Seconds::zero()) time_out();
    if (options_.check_cancelled && steady_now() - last_check_ >= poll_interval) {
      ResidencyState::unlocked(lock_, [&] { options_.check_cancelled(); });
      last_check_ = steady_now();
      return;  // A notice may have come meanwhile.
    }
    const Seconds most = options_.check_cancelled ? poll_interval : longest_wait;
    state_->waiters_changed.wait_for(lock_, std::min(left, most));
  }

  [[noreturn]] void time_out() const {
    std::string reason;
    for (const auto& [name, model] : state_->models) {
      if (model.leases() != 0) reason += "; " + quoted_model(name) + " is leased";
    }
    if (wake_->phase != Wake::Phase::queued) reason = "; its wake goes on";
    ++model_.counters.timeouts;
    fail(Cause::timed_out, "acquire " + quoted_model(model_.name) + ": timed out" + reason);
  }

  void leave_wake() noexcept {
    const std::shared_ptr<Wake> wake = std::exchange(wake_, nullptr);
    if (!wake) return;
    --wake->waiters;
    if (wake->phase == Wake::Phase::ended) {
      --model_.promised_leases;
      if (!model_.is_in_use()) state_->notify_scheduler();
    } else if (wake->phase == Wake::Phase::queued && wake->waiters == 0) {
      if (!wake->is_prefetch) state_->end_wake(*wake, nullptr);
      state_->notify_scheduler();
    }
  }

  const std::shared_ptr<ResidencyState>& state_;
  ResidencyState::StateLock& lock_;
  Model& model_;
  const AcquireOptions& options_;
  const Arrival arrival_;
  const bool is_capturing_ = captures_of(state_->device()).is_this_thread_capturing();
  const Seconds start_ = steady_now();
  Seconds last_check_ = start_;
  std::shared_ptr<Wake> wake_;
  bool needed_wake_ = false;
};

}  // namespace vmm::detail
