#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "vmm/detail/residency/candidates.hpp"
#include "vmm/detail/residency/evictions.hpp"
#include "vmm/detail/residency/model_switch.hpp"
#include "vmm/detail/residency/residency_state.hpp"

namespace vmm::detail {

/// Runs a queued wake if idle models can make the room. It is made, run and destroyed under the
/// lock and in a `Turn`, and gives up the lock in between.
class WakeAttempt {
 public:
  enum class Outcome {
    done,     ///< The wake has ended, or is to be tried again at once.
    blocked,  ///< It is still queued.
  };

  /// Only the front of the queue drains models.
  WakeAttempt(ResidencyState& state, ResidencyState::StateLock& lock, std::shared_ptr<Wake> wake,
              bool is_front) noexcept
      : state_(state),
        lock_(lock),
        wake_(std::move(wake)),
        model_(*wake_->model),
        is_front_(is_front) {}

  Outcome run() noexcept {
    try {
      const Room room = measure_room();
      if (wake_->phase == Wake::Phase::ended) return Outcome::done;  // Its waiters have given up.
      std::optional<EvictionPlan> plan = make_plan(room);
      if (plan && (plan->victims.empty() || state_.try_exclude_captures())) {
        carry_out(std::move(*plan));
      } else if (!plan && wake_->waiters == 0) {
        state_.end_wake(*wake_, nullptr);
      } else {
        if (!std::exchange(wake_->is_blocked, true)) state_.waiters_changed.notify_all();
        return Outcome::blocked;
      }
    } catch (...) {
      end_with_failure();
    }
    return Outcome::done;
  }

 private:
  static constexpr std::size_t most_attempts = 4;

  [[nodiscard]] std::size_t needed_bytes() const {
    return state_.allocator().stats(model_.tags).paused_bytes + wake_->extra_bytes;
  }

  [[nodiscard]] std::size_t shortfall(const Room& room) const {
    return excess(needed_bytes(), std::min(room.quota, room.device));
  }

  /// What a wake needs of the device besides the model. The driver takes a little for its tables.
  /// `DeviceBuffers` make a packed load about 7% faster, which for a large model is worth the
  /// memory that has to be free for them.
  [[nodiscard]] std::size_t extra_device_bytes() const {
    const std::size_t for_buffers = 4 * state_.arena.state()->backup_context().window_size();
    const std::size_t packed =
        state_.allocator().stats(state_.tags_with(&TagOptions::pack, model_)).paused_bytes;
    return std::max(needed_bytes() / 256, packed >= 32 * for_buffers ? for_buffers : 0);
  }

  /// The cache goes before any model does.
  Room measure_room() {
    Model::TagStates states =
        ResidencyState::unlocked(lock_, [&] { return state_.states_of(model_.tags); });
    model_.refresh(states);
    forget_finished_work(state_, lock_);
    return ResidencyState::unlocked(lock_, [&] {
      states.clear();
      AllocatorImpl& allocator = state_.allocator();
      const Room room = allocator.room();
      if (shortfall(room) == 0 || std::exchange(wake_->has_trimmed, true)) return room;
      allocator.trim_by(shortfall(room));
      return allocator.room();
    });
  }

  /// Empty if the wake has to wait.
  std::optional<EvictionPlan> make_plan(const Room& room) {
    const std::size_t lacking = shortfall(room);
    if (lacking == 0) return EvictionPlan{};
    // What may overflow takes the room of idle models, but waits for no other.
    const std::size_t optional_bytes =
        state_.allocator().stats(state_.tags_with(&TagOptions::overflow, model_)).paused_bytes;
    const std::size_t required = excess(lacking, optional_bytes);
    const Candidates candidates{state_, &model_, Candidates::For::wake, wake_->failed_victims};
    if (wake_->eviction_failure && required > candidates.all_bytes()) {
      std::rethrow_exception(wake_->eviction_failure);
    }
    can_spare_a_victim_ = candidates.can_spare_one(required);
    if (required <= candidates.idle_bytes) {
      return candidates.plan(lacking + (room.device < room.quota ? extra_device_bytes() : 0));
    }
    if (wake_->waiters == 0) return std::nullopt;
    if (candidates.busy_bytes + candidates.staying_bytes == 0) {
      // There is nothing to wait for. The resume says what is short, unless it finds the room.
      return EvictionPlan{};
    }
    const bool draining_helps =
        candidates.staying_bytes == 0 || required <= candidates.idle_bytes + candidates.busy_bytes;
    if (is_front_) state_.set_draining(draining_helps);
    return std::nullopt;
  }

  void carry_out(EvictionPlan plan) {
    if (wake_->evicts_separately && !plan.victims.empty()) return evict_first(std::move(plan));
    if (!try_switch(std::move(plan))) return;
    if (wake_->was_needed) {
      ++state_.wakes;
      ++model_.counters.wakes;
      model_.woken_at = model_.last_use = steady_now();
    }
    state_.end_wake(*wake_, nullptr);
  }

  /// The wake stays queued. A victim that gives back nothing is not asked again for it.
  void evict_first(EvictionPlan plan) {
    plan.victims.resize(1);
    const auto entry = wake_->failed_victims.insert(plan.victims.front()->name).first;
    try {
      const Report report = ModelSwitch{state_, lock_, std::move(plan), nullptr}.run();
      if (report.released_bytes != 0) wake_->failed_victims.erase(entry);
    } catch (...) {
      wake_->eviction_failure = std::current_exception();
      report_failure(state_, lock_);
    }
  }

  /// Returns false if the wake is queued again.
  bool try_switch(EvictionPlan plan) {
    ModelSwitch change{state_, lock_, std::move(plan), wake_.get()};
    wake_->phase = Wake::Phase::running;
    if (is_front_) state_.set_draining(false);
    try {
      model_.counters.loaded_bytes += change.run().loaded_bytes;
      return true;
    } catch (const OutOfMemory& error) {
      if (can_try_again_after(error)) {
        // The first time it is enough to measure the room again.
        if (wake_->attempts > 1) wake_->extra_bytes += shortfall_of(error);
        wake_->has_trimmed = false;
        wake_->phase = Wake::Phase::queued;
      } else if (!try_again_with_other_victims(change)) {
        throw;
      }
    } catch (...) {
      if (!try_again_with_other_victims(change)) throw;
    }
    return false;
  }

  /// For the exception that is being handled. Until the victims have made the room, it may be the
  /// trouble of one of them alone. Once a streamed lease has been given it is too late.
  bool try_again_with_other_victims(const ModelSwitch& failed) {
    if (!can_spare_a_victim_ || model_.leases() != 0 || failed.has_made_room()) return false;
    if (model_.is_resident()) return false;  // Only a hook has failed.
    wake_->evicts_separately = true;
    wake_->phase = Wake::Phase::running;
    wake_->operation = nullptr;
    report_failure(state_, lock_);
    wake_->phase = Wake::Phase::queued;
    return true;
  }

  /// Somebody else may have taken or freed memory since the room was measured.
  bool can_try_again_after(const OutOfMemory& error) {
    const bool lacked_room =
        error.resource() == Resource::device || error.resource() == Resource::quota;
    return lacked_room && wake_->phase == Wake::Phase::running && ++wake_->attempts < most_attempts;
  }

  /// For the exception that is being handled.
  void end_with_failure() noexcept {
    if (wake_->phase == Wake::Phase::ended) return;
    const bool is_unheard = wake_->waiters == 0 && model_.leases() == 0;
    ++model_.counters.failed_wakes;
    state_.end_wake(*wake_, std::current_exception());
    if (is_unheard) report_failure(state_, lock_);
  }

  ResidencyState& state_;
  ResidencyState::StateLock& lock_;
  const std::shared_ptr<Wake> wake_;
  Model& model_;
  const bool is_front_;
  bool can_spare_a_victim_ = false;
};

}  // namespace vmm::detail
