#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "vmm/detail/allocator/fence_tracker.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/residency/model_table.hpp"

namespace vmm::detail {

/// A condition variable cannot wait for ever, or for nearly that long.
inline constexpr Seconds longest_wait{3600};
/// For what sends no notice: streams, other processes, and a caller's `check_cancelled`.
inline constexpr Seconds poll_interval{0.01};

/// What a residency shares with its leases: the models, and the queue of wakes. `mutex` guards all
/// but the first group of members. It is never held across a driver call or a user's code.
class ResidencyState {
 public:
  using StateLock = std::unique_lock<std::mutex>;

  explicit ResidencyState(ArenaImpl of) : arena(std::move(of)), fences(device()) {}

  const ArenaImpl arena;
  FenceTracker fences;
  const Process::Generation process = Process::generation();

  [[nodiscard]] const AnyDevice& device() const noexcept { return arena.state()->device(); }
  [[nodiscard]] AllocatorImpl& allocator() const noexcept { return *arena.state()->allocator(); }

  [[nodiscard]] Model::TagStates states_of(const Tags& tags) const {
    Model::TagStates states;
    for (const std::string& tag : tags.names()) states.push_back(arena.state()->state_of(tag));
    return states;
  }

  std::mutex mutex;

  /// Runs `step` with the lock given up.
  template <class Step>
  static auto unlocked(StateLock& lock, Step step) {
    struct LockAgain {
      StateLock& lock;
      ~LockAgain() { lock.lock(); }
    };
    lock.unlock();
    const LockAgain afterwards{lock};
    return step();
  }

  /// Throws if this thread runs a callback, which a wake may be waiting for.
  void refuse_in_callback(const char* operation) const {
    if (!TagLock::is_held_by_this_thread() && turn_owner != std::this_thread::get_id()) return;
    fail(Cause::invalid_state,
         operation + std::string(": a callback of the arena cannot wait for models"));
  }

  /// Throws if the tag is that of a model with no lease. It takes the lock.
  void require_lease(std::string_view tag) {
    const std::lock_guard lock{mutex};
    const Model* owner = models.owner_of(tag);
    if (owner == nullptr || owner->leases() != 0) return;
    fail(Cause::invalid_state,
         quoted_tag(tag) + " is part of " + quoted_model(owner->name) + ", which has no lease");
  }

  // Models.

  ModelTable models;

  [[nodiscard]] Model& model(std::string_view name) {
    Model* found = models.find(name);
    if (found == nullptr) fail(Cause::invalid_argument, "there is no " + quoted_model(name));
    return *found;
  }

  /// Those of a model's tags for which an option is set.
  [[nodiscard]] Tags tags_with(bool TagOptions::* option, const Model& model) const {
    std::vector<std::string> names;
    for (const std::string& tag : model.tags.names()) {
      if (*arena.state()->options_of(tag).*option) names.push_back(tag);
    }
    return names;
  }

  /// Whether an idle model may have overflowed memory for which there now is room.
  bool is_overflow_check_due = false;

  // Leases. They are numbered from 1 as they are given.

  /// For a model that need not be resident. Returns 0 if another call is changing it.
  [[nodiscard]] std::uint64_t try_add_lease(Model& model) {
    return model.try_add_lease(next_lease_) ? next_lease_++ : 0;
  }

  /// Returns 0 unless the model is awake, and nothing is changing it.
  [[nodiscard]] std::uint64_t try_lease_awake(Model& model) {
    if (!is_awake(model)) return 0;
    const std::uint64_t number = try_add_lease(model);
    if (number == 0 || model.is_resident()) return number;
    model.remove_lease(number);  // A pause has ended in between.
    return 0;
  }

  [[nodiscard]] static bool is_awake(const Model& model) noexcept {
    const bool is_waking = model.wake && model.wake->phase != Wake::Phase::queued;
    return !is_waking && !model.is_being_evicted && model.is_resident() && !model.awaits_hook();
  }

  void end_lease(Model& model, std::uint64_t number) noexcept {
    model.remove_lease(number);
    model.last_use = steady_now();
    if (model.leases() != 0) return;
    if (model.may_overflow()) is_overflow_check_due = true;
    if (!queue.empty() || is_overflow_check_due) notify_scheduler();
  }

  // Draining: while the front of the queue waits for leases to end, models that could make room for
  // it get no new ones.

  void set_draining(bool is_draining) noexcept {
    if (is_draining == first_drained_lease_.has_value()) return;
    first_drained_lease_ = is_draining ? std::optional{next_lease_} : std::nullopt;
    waiters_changed.notify_all();
  }

  [[nodiscard]] bool is_draining(const Model& model) const noexcept {
    return first_drained_lease_ && !model.options.pinned && !model.is_in_minimum_stay(steady_now());
  }

  /// Whether the drain may be waiting for this thread, which therefore must not wait behind it.
  /// Only older leases count, or a thread whose leases always overlap would never let it end.
  [[nodiscard]] bool is_drain_waiting_for_this_thread() const noexcept {
    return first_drained_lease_ && std::ranges::any_of(models, [&](const auto& entry) {
             return !entry.second.options.pinned &&
                    entry.second.has_lease_of_this_thread_before(*first_drained_lease_);
           });
  }

  // Wakes.

  std::list<std::shared_ptr<Wake>> queue;  ///< All that have not ended, oldest first.
  std::uint64_t wakes = 0;                 ///< The clock of `Demand`.

  /// The model's wake, which is queued if it has none.
  const std::shared_ptr<Wake>& request_wake(Model& model, const std::vector<ByteRange>& order) {
    if (model.wake) return model.wake;
    auto wake = std::make_shared<Wake>();
    wake->model = &model;
    wake->order = order;
    queue.push_back(wake);
    notify_scheduler();
    return model.wake = std::move(wake);
  }

  /// The caller keeps `wake` alive.
  void end_wake(Wake& wake, std::exception_ptr failure) noexcept {
    if (queue.front().get() == &wake) set_draining(false);
    wake.phase = Wake::Phase::ended;
    wake.failure = std::move(failure);
    wake.model->promised_leases += wake.waiters;
    queue.remove(std::exchange(wake.model->wake, nullptr));
    waiters_changed.notify_all();
    notify_scheduler();
  }

  // Captures. The residency's thread does not wait for one: it has other wakes to serve, and the
  // capturing thread may be waiting for it. It keeps a place in the queue, and asks again later.

  /// For the residency's thread: whether announced captures are now kept out, so that it can evict.
  [[nodiscard]] bool try_exclude_captures() {
    if (!no_captures_) no_captures_ = captures_of(device()).join(CaptureQueue::Kind::call);
    is_waiting_for_capture_ = !no_captures_->wait_for({});
    return !is_waiting_for_capture_;
  }

  [[nodiscard]] bool is_waiting_for_capture() const noexcept { return is_waiting_for_capture_; }

  /// After each round of that thread. Returns whether it still waits for a capture.
  bool keep_place_if_waiting() noexcept {
    if (!std::exchange(is_waiting_for_capture_, false)) no_captures_.reset();
    return no_captures_.has_value();
  }

  // Notices.

  std::condition_variable waiters_changed;  ///< A wake, the drain or the turn has moved on.
  std::condition_variable scheduler_changed;
  bool has_news_for_scheduler = false;

  void notify_scheduler() noexcept {
    has_news_for_scheduler = true;
    scheduler_changed.notify_one();
  }

  // See `Turn`.
  std::uint64_t turns_issued = 0;
  std::uint64_t turns_served = 0;
  std::thread::id turn_owner;

 private:
  std::uint64_t next_lease_ = 1;
  std::optional<std::uint64_t> first_drained_lease_;
  std::optional<CaptureQueue::Place> no_captures_;
  bool is_waiting_for_capture_ = false;
};

/// The sole right to wake, evict or remove models. Callers get it in the order of their arrival. It
/// is made and destroyed under the lock, which can be given up in between.
class Turn {
 public:
  Turn(ResidencyState& state, ResidencyState::StateLock& lock) : state_(state) {
    const std::uint64_t ticket = state.turns_issued++;
    state.waiters_changed.wait(lock, [&] { return state.turns_served == ticket; });
    state.turn_owner = std::this_thread::get_id();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    state_.turn_owner = {};
    if (++state_.turns_served != state_.turns_issued) state_.waiters_changed.notify_all();
  }

 private:
  ResidencyState& state_;
};

}  // namespace vmm::detail
