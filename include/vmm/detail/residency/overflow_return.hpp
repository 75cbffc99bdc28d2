#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/residency/evictions.hpp"
#include "vmm/detail/residency/residency_state.hpp"

namespace vmm::detail {

/// The device memory that overflowed chunks could take now. It gives up the lock.
inline std::size_t room_for_overflow(ResidencyState& state, ResidencyState::StateLock& lock) {
  const Room room = ResidencyState::unlocked(lock, [&] { return state.allocator().room(); });
  return std::min(room.quota, excess(room.device, overflow_headroom(state.device())));
}

/// Whether no work can be queued on a model that is awake. A pinned model is never changed.
inline bool can_move_memory_of(const Model& model) noexcept {
  return !model.options.pinned && !model.is_in_use() && !model.wake && model.is_resident();
}

/// Brings back as much of one model's overflowed memory as fits with no eviction.
inline void return_overflow_of(ResidencyState& state, ResidencyState::StateLock& lock,
                               Model& model) {
  const Tags tags = state.tags_with(&TagOptions::overflow, model);
  if (state.allocator().stats(tags).offloaded_bytes == 0) return;
  const std::size_t room = room_for_overflow(state, lock);
  model.insufficient_room = std::min(model.insufficient_room, room);
  if (room == model.insufficient_room || !can_move_memory_of(model)) return;
  if (!state.try_exclude_captures()) {
    state.is_overflow_check_due = true;
    return;
  }
  model.insufficient_room = room;  // So that a failure is not repeated after every lease.
  const Report report = ResidencyState::unlocked(lock, [&] {
    return Operation{state.arena.state(), TagSelection::to_relocate(tags, {Location::device})}
        .run();
  });
  model.counters.loaded_bytes += report.loaded_bytes;
  if (report.loaded_bytes != 0 || model.is_in_use()) model.insufficient_room = 0;
}

/// The same for all models with no lease, while no wake needs the room. It needs the lock and a
/// `Turn`, and gives up the lock meanwhile.
inline void return_overflow(ResidencyState& state, ResidencyState::StateLock& lock) noexcept {
  if (!state.queue.empty() || !std::exchange(state.is_overflow_check_due, false)) return;
  for (auto& entry : state.models) {
    Model& model = entry.second;
    if (!model.may_overflow() || !can_move_memory_of(model)) continue;
    try {
      return_overflow_of(state, lock, model);
    } catch (...) {
      report_failure(state, lock);
    }
    if (state.queue.empty()) continue;
    state.is_overflow_check_due = true;
    return;
  }
}

}  // namespace vmm::detail
