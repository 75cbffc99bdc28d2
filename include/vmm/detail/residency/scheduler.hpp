#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string_view>
#include <thread>

#include "vmm/detail/base/start_thread.hpp"
#include "vmm/detail/residency/evictions.hpp"
#include "vmm/detail/residency/overflow_return.hpp"
#include "vmm/detail/residency/residency_state.hpp"
#include "vmm/detail/residency/wake_attempt.hpp"

namespace vmm::detail {

/// A residency's thread, which serves the queue of wakes and the idle timeouts, and brings back
/// what has overflowed. While this lives, idle models also make room for allocations, and a copy in
/// a model needs a lease.
class Scheduler {
 public:
  explicit Scheduler(const ArenaImpl& arena)
      : state_(make_process_local<ResidencyState>(arena)),
        pressure_handler_(std::make_shared<PressureHandler>(
            [state = state_](std::string_view tag, std::size_t shortfall) {
              return evict_for_allocation(*state, tag, shortfall);
            })),
        copy_check_(std::make_shared<CopyCheck>(
            [state = state_](std::string_view tag) { state->require_lease(tag); })) {
    if (!state_->allocator().set_pressure_handler(pressure_handler_)) {
      fail(Cause::invalid_state, "the arena has a residency already");
    }
    state_->allocator().set_copy_check(copy_check_);
    thread_ = start_thread([this] { run(); });
  }
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  ~Scheduler() {
    {
      const std::lock_guard lock{state_->mutex};
      is_closing_ = true;
      state_->notify_scheduler();
    }
    thread_.join();
  }

  [[nodiscard]] const std::shared_ptr<ResidencyState>& state() const noexcept { return state_; }

 private:
  using StateLock = ResidencyState::StateLock;

  /// New captures wait while this thread has a place in the queue, so it asks often.
  static constexpr Seconds capture_poll_interval{0.002};

  void run() noexcept {
    ResidencyState& state = *state_;
    StateLock lock{state.mutex};
    while (!is_closing_) {
      state.has_news_for_scheduler = false;
      Seconds until_next = serve(lock);
      if (state.keep_place_if_waiting()) until_next = std::min(until_next, capture_poll_interval);
      state.scheduler_changed.wait_for(lock, until_next,
                                       [&] { return state.has_news_for_scheduler; });
    }
    state.keep_place_if_waiting();  // It waits no more, and leases can keep the state alive.
  }

  /// Does at most one wake or eviction. Returns how long nothing more is due, unless there is news.
  Seconds serve(StateLock& lock) noexcept {
    const Process::ExitGuard guard;
    const Turn turn{*state_, lock};
    if (is_closing_ || serve_queue(lock)) return Seconds::zero();
    const Seconds until_timeout = serve_idle_timeouts(lock);
    return_overflow(*state_, lock);
    return std::min(until_timeout, state_->queue.empty() ? longest_wait : poll_interval);
  }

  /// Returns whether it has run a wake, or the queue has changed.
  bool serve_queue(StateLock& lock) noexcept {
    bool is_front = true;
    for (const std::shared_ptr<Wake>& queued : state_->queue) {
      // Leases from a wake that failed may still queue work on the memory that it mapped.
      if (queued->model->leases() != 0 && !queued->model->is_resident()) continue;
      if (!is_front && !queued->may_overtake) continue;
      const WakeAttempt::Outcome outcome = WakeAttempt{*state_, lock, queued, is_front}.run();
      if (outcome == WakeAttempt::Outcome::done) return true;
      is_front = false;
    }
    if (is_front) state_->set_draining(false);
    return false;
  }

  /// Evicts at most one model. Returns the time until the next can be due.
  Seconds serve_idle_timeouts(StateLock& lock) noexcept {
    ModelTable& models = state_->models;
    const Seconds now = steady_now();
    while (Model* model = models.next_idle_check()) {
      if (model->idle_check > now) return std::max(model->idle_check - now, poll_interval);
      const Seconds timeout = model->options.idle_timeout;
      const bool is_wanted = model->is_in_use() || model->wake;
      const Seconds left = is_wanted ? timeout : timeout - (now - model->last_use);
      const Seconds until_check = left > Seconds::zero() ? left : timeout;
      models.schedule_idle_check(*model, now + std::max(until_check, poll_interval));
      if (is_wanted || left > Seconds::zero()) continue;
      if (evict_if_idle(*state_, lock, *model)) {
        state_->is_overflow_check_due = true;
        return Seconds::zero();
      }
      if (state_->is_waiting_for_capture() && model->idle_check != forever) {
        models.schedule_idle_check(*model, now);
        return poll_interval;
      }
    }
    return forever;
  }

  const std::shared_ptr<ResidencyState> state_;
  const std::shared_ptr<const PressureHandler> pressure_handler_;
  const std::shared_ptr<const CopyCheck> copy_check_;
  bool is_closing_ = false;  // Under the state's lock.
  std::thread thread_;
};

}  // namespace vmm::detail
