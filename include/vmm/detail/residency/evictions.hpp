#pragma once

// The evictions that are not part of a wake.

#include <cstddef>
#include <string_view>

#include "vmm/detail/residency/candidates.hpp"
#include "vmm/detail/residency/model_switch.hpp"
#include "vmm/detail/residency/residency_state.hpp"

namespace vmm::detail {

/// Hands the exception that is being handled to the device's handler. It gives up the lock.
inline void report_failure(ResidencyState& state, ResidencyState::StateLock& lock) noexcept {
  ResidencyState::unlocked(lock, [&] { state.device().quietly([] { throw; }); });
}

/// Asks the streams on which leases have ended how far they are. It gives up the lock.
inline void forget_finished_work(ResidencyState& state, ResidencyState::StateLock& lock) {
  const FenceProgress progress =
      ResidencyState::unlocked(lock, [&] { return state.fences.poll(); });
  for (auto& [name, model] : state.models) model.forget_finished_work(progress);
}

/// For a model that is not in use, under the lock and in a `Turn`.
inline void evict_whole(ResidencyState& state, ResidencyState::StateLock& lock, Model& model) {
  const Candidates candidates{state, &model, Candidates::For::allocation};
  ModelSwitch{state, lock, candidates.plan_for(model), nullptr}.run();
}

/// For a model whose idle timeout has passed, under the lock and in a `Turn`. Returns whether it
/// has tried to evict it. After a failure the timeout starts again.
inline bool evict_if_idle(ResidencyState& state, ResidencyState::StateLock& lock,
                          Model& model) noexcept {
  try {
    if (state.allocator().stats(model.tags).resident_bytes == 0) return false;
    const Seconds last_use = model.last_use;
    forget_finished_work(state, lock);
    if (model.is_in_use() || model.last_use != last_use || !model.unfinished_work.empty())
      return false;
    model.last_use = steady_now() + poll_interval;  // Or a timeout of zero would never rest.
    evict_whole(state, lock, model);
  } catch (...) {
    model.last_use = steady_now() + poll_interval;
    report_failure(state, lock);
  }
  return true;
}

/// A `PressureHandler`. It evicts nothing unless idle models can make up all of the shortfall.
inline bool evict_for_allocation(ResidencyState& state, std::string_view tag,
                                 std::size_t shortfall) {
  ResidencyState::StateLock lock{state.mutex};
  if (state.turn_owner == std::this_thread::get_id()) return false;
  const Turn turn{state, lock};
  try {
    forget_finished_work(state, lock);
    const Candidates candidates{state, state.model_of_tag(tag), Candidates::For::allocation};
    if (candidates.idle_bytes < shortfall) return false;
    return ModelSwitch{state, lock, candidates.plan(shortfall), nullptr}.run().released_bytes != 0;
  } catch (...) {
    report_failure(state, lock);
    return false;
  }
}

}  // namespace vmm::detail
