#pragma once

// The evictions that are not part of a wake.

#include <chrono>
#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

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
  state.models.forget_finished_work(progress);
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
    if (!state.try_exclude_captures()) return false;
    model.last_use = steady_now() + poll_interval;  // Or a timeout of zero would never rest.
    ModelSwitch{state, lock, {{&model}}, nullptr}.run();
  } catch (...) {
    model.last_use = steady_now() + poll_interval;
    report_failure(state, lock);
  }
  return true;
}

/// How long an allocation waits for an announced capture before it does without an eviction. There
/// is a limit because the capture may be waiting for it, as for the thread of a backward pass.
inline constexpr std::chrono::seconds longest_capture{10};

/// Has idle models other than `wanted` give back `shortfall` bytes, and returns what they gave. It
/// stops as soon as they cannot make up all that is left. They go one at a time, so that one whose
/// eviction fails is passed over. It needs the lock and a `Turn`.
inline std::size_t evict_idle_models(ResidencyState& state, ResidencyState::StateLock& lock,
                                     const Model* wanted, std::size_t shortfall) {
  forget_finished_work(state, lock);
  std::size_t released = 0;
  std::set<std::string> tried;
  std::optional<CaptureQueue::Place> no_captures;
  while (released < shortfall) {
    const Candidates candidates{state, wanted, Candidates::For::allocation, tried};
    if (candidates.idle_bytes < shortfall - released) break;
    if (!no_captures) {
      no_captures = captures_of(state.device()).join(CaptureQueue::Kind::call);
      if (!ResidencyState::unlocked(lock, [&] { return no_captures->wait_for(longest_capture); })) {
        break;
      }
      continue;  // Models may have been leased meanwhile.
    }
    EvictionPlan plan = candidates.plan(shortfall - released);
    plan.victims.resize(1);
    tried.insert(plan.victims.front()->name);
    try {
      released += ModelSwitch{state, lock, std::move(plan), nullptr}.run().released_bytes;
    } catch (...) {
      report_failure(state, lock);
    }
  }
  return released;
}

/// A `PressureHandler`.
inline bool evict_for_allocation(ResidencyState& state, std::string_view tag,
                                 std::size_t shortfall) {
  ResidencyState::StateLock lock{state.mutex};
  if (state.turn_owner == std::this_thread::get_id()) return false;
  const Turn turn{state, lock};
  try {
    return evict_idle_models(state, lock, state.models.owner_of(tag), shortfall) != 0;
  } catch (...) {
    report_failure(state, lock);
    return false;
  }
}

/// See `Residency::make_room`. Quotas and the margin limit only the arena, so they play no part.
inline std::size_t make_room_on_device(ResidencyState& state, std::size_t bytes) {
  ResidencyState::StateLock lock{state.mutex};
  if (TagLock::is_held_by_this_thread() || state.turn_owner == std::this_thread::get_id()) return 0;
  if (captures_of(state.device()).is_this_thread_capturing()) return 0;
  const Turn turn{state, lock};
  std::size_t trimmed = 0;
  const std::size_t shortfall = ResidencyState::unlocked(lock, [&] {
    const std::size_t lacking = excess(bytes, state.device().memory_info().free);
    if (lacking == 0) return lacking;
    trimmed = state.allocator().trim_by(lacking);
    return excess(lacking, trimmed);
  });
  return shortfall == 0 ? trimmed : trimmed + evict_idle_models(state, lock, nullptr, shortfall);
}

}  // namespace vmm::detail
