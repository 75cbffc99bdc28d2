#pragma once

// Whether one program gives memory to another. The taker plans by it, and the giver asks again with
// its own present state before it gives.

#include <algorithm>

#include "policy/snapshot.hpp"

namespace vmm::run::policy {

/// From when `holder` gives to `taker`, if nothing changes but the time. It may be `forever`.
inline Time gives_from(const ProgramState& holder, const ProgramState& taker) {
  if (holder.is_stopped || holder.phase == Phase::taking) return forever;
  Time time = holder.unable_until;
  if (holder.phase == Phase::waiting || holder.is_asleep) return time;

  // One that has got memory ahead of its rank has only borrowed it. Otherwise small programs could
  // keep a large one waiting for ever.
  const bool is_outranked = taker.outranks(holder);
  const bool has_borrowed = is_outranked && taker.waiting_since < holder.stay_start;
  if (!has_borrowed) time = std::max(time, holder.stay_start + holder.minimum_stay);
  if (!holder.is_busy || is_outranked) return time;
  return holder.priority > taker.priority ? forever : std::max(time, holder.turn_end);
}

inline Offer offer_of(const ProgramState& holder, const ProgramState& taker, Time now) {
  if (now < gives_from(holder, taker)) return Offer::none;
  if (holder.phase == Phase::waiting)
    return taker.outranks(holder) ? Offer::waiting_behind : Offer::waiting_ahead;
  return holder.is_busy ? Offer::busy : Offer::idle;
}

/// What giving to `taker` does to the turn of `holder`.
inline Standing::Turn turn_after_giving(const ProgramState& holder, const ProgramState& taker) {
  return holder.is_busy && taker.outranks(holder) ? Standing::Turn::is_interrupted
                                                  : Standing::Turn::ends;
}

}  // namespace vmm::run::policy
