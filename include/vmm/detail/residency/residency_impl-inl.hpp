#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iterator>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/arena/arena_impl-inl.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/residency/acquisition.hpp"
#include "vmm/detail/residency/residency_impl.hpp"
#include "vmm/detail/residency/scheduler.hpp"

namespace vmm::detail {

/// Throws for a time that is negative or not a number.
inline void check_time(Seconds time, const char* name) {
  if (time.count() >= 0) return;
  fail(Cause::invalid_argument, name + std::string(" must be zero or more seconds"));
}

inline void check_model_options(const ModelOptions& options) {
  check_time(options.minimum_stay, "minimum_stay");
  check_time(options.idle_timeout, "idle_timeout");
}

/// Each once, in the order given. Throws for a name that is unknown. It needs the lock.
inline std::vector<Model*> find_models(ResidencyState& state, const Tags& names) {
  std::vector<Model*> models;
  if (names.is_all()) {
    for (auto& entry : state.models) models.push_back(&entry.second);
  }
  std::set<std::string_view> seen;
  for (const std::string& name : names.names()) {
    if (seen.insert(name).second) models.push_back(&state.model(name));
  }
  return models;
}

VMM_INLINE ResidencyState& LeaseImpl::state() const {
  if (!state_) fail(Cause::invalid_state, "this lease has ended");
  check_usable(state_->device());
  return *state_;
}

VMM_INLINE void LeaseImpl::block(StreamHandle stream, ByteRange range) const {
  static_cast<void>(state());
  if (wake_ && range.data != nullptr && range.size != 0) wake_->operation->block(stream, range);
}

VMM_INLINE void LeaseImpl::wait() const {
  std::unique_lock lock{state().mutex};
  if (!wake_) return;
  if (wake_->phase != Wake::Phase::ended) state_->refuse_in_callback("wait");
  state_->waiters_changed.wait(lock, [&] { return wake_->phase == Wake::Phase::ended; });
  if (wake_->failure) std::rethrow_exception(wake_->failure);
}

VMM_INLINE void LeaseImpl::end() noexcept {
  if (state_ && Process::is(state_->process)) {
    const std::lock_guard lock{state_->mutex};
    state_->end_lease(*model_, number_);
  }
  wake_.reset();
  state_.reset();
}

VMM_INLINE void LeaseImpl::end_after(StreamHandle stream) {
  const Fence fence = fence_after(state().device(), state_->fences, stream);
  if (!fence.is_pending()) fail(Cause::invalid_state, "end_after: the stream is capturing");
  {
    std::unique_lock lock{state_->mutex};
    constexpr std::ptrdiff_t streams_worth_keeping = 16;
    if (std::ranges::distance(model_->unfinished_work) >= streams_worth_keeping)
      forget_finished_work(*state_, lock);
    state_->models.add_unfinished_work(*model_, fence);
  }
  end();
}

VMM_INLINE ResidencyImpl::ResidencyImpl(const ArenaImpl& arena)
    : scheduler_(make_process_local<Scheduler>(arena)) {}

VMM_INLINE const std::shared_ptr<ResidencyState>& ResidencyImpl::state() const {
  if (!scheduler_) fail(Cause::invalid_state, "this residency was moved from");
  check_usable(scheduler_->state()->device());
  return scheduler_->state();
}

VMM_INLINE void ResidencyImpl::add(std::string_view model, const Tags& tags,
                                   const ModelOptions& options) const try {
  ResidencyState& shared = *state();
  check_model_options(options);
  if (tags.names().empty()) fail(Cause::invalid_argument, "its tags must be named");
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const std::string& tag : tags.names()) {
    if (seen.insert(tag).second) names.push_back(tag);
  }
  const std::lock_guard lock{shared.mutex};
  if (shared.models.find(model) != nullptr)
    fail(Cause::invalid_argument, "it has been added already");
  for (const std::string& tag : names) {
    if (const Model* owner = shared.models.owner_of(tag)) {
      fail(Cause::invalid_argument, quoted_tag(tag) + " belongs to " + quoted_model(owner->name));
    }
  }
  shared.models.add(model, names, shared.states_of(names), options);
  shared.notify_scheduler();
} catch (Error& error) {
  add_context(error, "add " + quoted_model(model));
  throw;
}

VMM_INLINE void ResidencyImpl::configure(std::string_view model,
                                         const ModelOptions& options) const {
  check_model_options(options);
  ResidencyState& shared = *state();
  const std::lock_guard lock{shared.mutex};
  shared.models.configure(shared.model(model), options);
  shared.notify_scheduler();
  shared.waiters_changed.notify_all();
}

VMM_INLINE void ResidencyImpl::remove(std::string_view model) const {
  ResidencyState& shared = *state();
  ModelTable::ByName::node_type removed;  // Destroyed once the mutex is unlocked.
  std::unique_lock lock{shared.mutex};
  shared.refuse_in_callback("remove");
  const Turn turn{shared, lock};
  Model& known = shared.model(model);
  const std::shared_ptr<Wake> wake = known.wake;
  if (known.is_in_use() || (wake && wake->waiters != 0)) {
    fail(Cause::invalid_state, "remove: " + quoted_model(model) + " is leased or waited for");
  }
  if (wake) shared.end_wake(*wake, nullptr);
  removed = shared.models.remove(known);
}

VMM_INLINE ModelOptions ResidencyImpl::options(std::string_view model) const {
  ResidencyState& shared = *state();
  const std::lock_guard lock{shared.mutex};
  return shared.model(model).options;
}

VMM_INLINE std::vector<std::string> ResidencyImpl::models() const {
  ResidencyState& shared = *state();
  const std::lock_guard lock{shared.mutex};
  std::vector<std::string> names;
  for (const auto& entry : shared.models) names.push_back(entry.first);
  return names;
}

VMM_INLINE ModelStats ResidencyImpl::stats(std::string_view model) const {
  ResidencyState& shared = *state();
  const std::lock_guard lock{shared.mutex};
  const Model& known = shared.model(model);
  ModelStats stats = known.counters;
  stats.is_awake = ResidencyState::is_awake(known);
  stats.leases = known.leases();
  stats.waiters = known.promised_leases + (known.wake ? known.wake->waiters : 0);
  return stats;
}

VMM_INLINE LeaseImpl ResidencyImpl::acquire(std::string_view model, const AcquireOptions& options,
                                            Arrival arrival) const {
  check_time(options.timeout, "timeout");
  std::shared_ptr<ResidencyState> shared = state();
  std::unique_lock lock{shared->mutex};
  Model& wanted = shared->model(model);
  wanted.demand.add_use(shared->wakes);
  if (const std::uint64_t number = try_hit(*shared, wanted)) {
    ++wanted.counters.hits;
    return {std::move(shared), wanted, number, nullptr};
  }
  shared->refuse_in_callback("acquire");
  check_wake(*shared, lock, model, options.order);
  return Acquisition{shared, lock, shared->model(model), options, arrival}.run();
}

VMM_INLINE void ResidencyImpl::prefetch(const Tags& models) const {
  ResidencyState& shared = *state();
  const std::lock_guard lock{shared.mutex};
  for (Model* wanted : find_models(shared, models)) {
    wanted->demand.add_use(shared.wakes);
    wanted->last_use = steady_now();
    if (!ResidencyState::is_awake(*wanted)) shared.request_wake(*wanted, {})->is_prefetch = true;
  }
}

VMM_INLINE void ResidencyImpl::sleep(const Tags& models) const {
  ResidencyState& shared = *state();
  std::unique_lock lock{shared.mutex};
  shared.refuse_in_callback("sleep");
  const CaptureExclusions no_captures =
      ResidencyState::unlocked(lock, [&] { return exclude_captures_on({shared.device()}); });
  const Turn turn{shared, lock};
  std::vector<Model*> victims = find_models(shared, models);
  for (const Model* model : victims) {
    if (!model->is_in_use()) continue;
    fail(Cause::invalid_state, "sleep: " + quoted_model(model->name) + " is leased");
  }
  if (!victims.empty()) ModelSwitch{shared, lock, {std::move(victims)}, nullptr}.run();
}

VMM_INLINE std::size_t ResidencyImpl::make_room(std::size_t bytes) const {
  return make_room_on_device(*state(), bytes);
}

}  // namespace vmm::detail
