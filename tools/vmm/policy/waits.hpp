#pragma once

// What else follows from a snapshot: when a wait is pointless, when it has been too long, and when
// emptying a cache may end it.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "policy/offers.hpp"
#include "policy/plan.hpp"

namespace vmm::run::policy {

/// What `taker` could have on a GPU, if it waited for as long as that takes. A program that has
/// failed to save its memory may still end, and one that has begun its work waits for that.
inline std::uint64_t attainable_bytes(const Snapshot& snapshot, const ProgramState& taker,
                                      std::size_t gpu) {
  const bool has_begun = taker.is_asleep || taker.on(gpu).resident != 0;
  std::uint64_t bytes = snapshot.free[gpu];
  for (const ProgramState& other : snapshot.programs) {
    const bool cannot_give = other.has_failed && snapshot.now < other.unable_until;
    const bool is_awaited = has_begun && other.phase == Phase::running;
    if (&other != &taker && (!cannot_give || is_awaited)) bytes += other.on(gpu).resident;
  }
  return bytes;
}

/// Whether all that `taker` wants is attainable.
inline bool can_fit(const Snapshot& snapshot, const ProgramState& taker) {
  return std::ranges::all_of(taker.gpus, [&](const Usage& usage) {
    return usage.wanted <= attainable_bytes(snapshot, taker, usage.gpu);
  });
}

/// Memory is counted wrongly for a moment while it changes hands.
inline constexpr Duration patience_for_contexts = 2s;

/// Two programs may each be unable to wake beside the context of the other, and neither will then
/// end. So they go into a deep sleep, beginning with the one that is last in the queue.
inline bool must_give_context(const Snapshot& snapshot, const ProgramState& taker) {
  const auto is_stuck = [&](const ProgramState& program) {
    return program.phase == Phase::waiting && program.purpose == Purpose::wake &&
           !program.is_stopped && snapshot.now >= program.waiting_since + patience_for_contexts &&
           !can_fit(snapshot, program);
  };
  const auto could_give = [&](const ProgramState& program) {
    return !program.is_in_deep_sleep && snapshot.now >= program.keeps_context_until;
  };
  if (!is_stuck(taker) || !could_give(taker)) return false;
  bool would_help = false;
  for (const ProgramState& other : snapshot.programs) {
    if (&other == &taker || !taker.competes_with(other) || !is_stuck(other)) continue;
    if (taker.outranks(other) && could_give(other)) return false;
    would_help = true;
  }
  return would_help;
}

/// A capture that lasts this long beside a waiting call is taken to be waiting for that call.
inline constexpr Duration patience_for_captures = 2s;

/// A program cannot give during a graph capture, so two that allocate in theirs may each wait for
/// the other. Only a failure ends that, and it falls to the one that is last in the queue.
inline bool must_end_deadlock(const Snapshot& snapshot, const ProgramState& taker) {
  std::vector<const ProgramState*> stuck;
  for (const ProgramState& program : snapshot.programs) {
    if (program.phase == Phase::waiting && !program.is_stopped &&
        snapshot.now >= program.capturing_since + patience_for_captures)
      stuck.push_back(&program);
  }
  const auto is_stuck = [&](const ProgramState& program) {
    return std::ranges::find(stuck, &program) != stuck.end();
  };
  const auto can_be_served = [&](const ProgramState* waiter) {
    return std::ranges::all_of(waiter->gpus, [&](const Usage& usage) {
      std::uint64_t bytes = snapshot.free[usage.gpu];
      for (const ProgramState& other : snapshot.programs) {
        if (!is_stuck(other)) bytes += other.on(usage.gpu).resident;
      }
      return usage.wanted <= bytes;
    });
  };
  // One that can be served will end its capture, and can give after that.
  for (auto served = std::ranges::find_if(stuck, can_be_served); served != stuck.end();
       served = std::ranges::find_if(stuck, can_be_served)) {
    stuck.erase(served);
  }
  return is_stuck(taker) && std::ranges::none_of(stuck, [&](const ProgramState* other) {
           return taker.outranks(*other) && taker.competes_with(*other);
         });
}

/// What the length of `taker`'s turn follows from, besides its own hand-over.
inline Rivals rivals_of(const Snapshot& snapshot, const ProgramState& taker,
                        const std::vector<Gift>& gifts) {
  Rivals rivals;
  for (const ProgramState& other : snapshot.programs) {
    const bool is_queued = other.phase != Phase::running;
    if (&other == &taker || !(other.is_busy || is_queued) || !taker.competes_with(other)) continue;
    rivals.costs.add(other.cost);
    const Duration present_wait = is_queued ? snapshot.now - other.waiting_since : Duration{};
    rivals.least_waited = std::min(rivals.least_waited, other.waited + present_wait);
  }
  rivals.has_request_used_up_turn = std::ranges::any_of(gifts, [&](const Gift& gift) {
    const ProgramState& giver = snapshot.programs[gift.giver];
    return gift.offer == Offer::busy && giver.urgency == Urgency::request && !taker.outranks(giver);
  });
  return rivals;
}

/// Adds `elapsed` to the time that `waiter` has lost to requests, if it is waiting for one. Once
/// that is a whole turn, it is overdue. So requests cannot starve a busy program.
inline void count_wait(Standing& standing, const Snapshot& snapshot, const ProgramState& waiter,
                       Duration elapsed) {
  if (standing.urgency != Urgency::regular) return;
  const auto request = std::ranges::find_if(snapshot.programs, [&](const ProgramState& other) {
    const bool is_in_turn = other.is_busy && snapshot.now < other.turn_end;
    return other.urgency == Urgency::request && other.priority == waiter.priority &&
           !other.is_stopped && (other.phase == Phase::taking || is_in_turn) &&
           waiter.competes_with(other);
  });
  if (request == snapshot.programs.end()) return;
  standing.passed_over += elapsed;
  // The cost of a hand-over is not known until it has ended.
  if (request->phase == Phase::taking) return;
  if (standing.passed_over < std::max(standing.turn_length(), request->turn_length())) return;
  standing.urgency = Urgency::overdue;
  standing.queued_at = snapshot.now;
  standing.passed_over = {};
  standing.turn_left = {};
}

/// Whether an allocation should first empty its own program's cache, as it would after a refusal
/// by the driver. It need not where idle programs have the memory, and it is too late where
/// programs are taking turns already.
inline bool empties_own_cache_first(const Snapshot& snapshot, const ProgramState& taker) {
  const auto is_waiting = [&](const ProgramState& other) {
    return &other != &taker && other.phase != Phase::running && taker.competes_with(other);
  };
  const auto needs_busy_programs = [&](const Usage& usage) {
    std::uint64_t bytes = snapshot.free[usage.gpu];
    for (const ProgramState& other : snapshot.programs) {
      if (&other != &taker && offer_of(other, taker, snapshot.now) == Offer::idle)
        bytes += other.on(usage.gpu).resident;
    }
    return bytes < usage.wanted;
  };
  return std::ranges::none_of(snapshot.programs, is_waiting) &&
         std::ranges::any_of(taker.gpus, needs_busy_programs);
}

/// Whether there is a wait for which `holder` should empty its caches. It may be its own. A request
/// that only has to wake would be delayed by that.
inline bool is_cache_wanted(const Snapshot& snapshot, const ProgramState& holder) {
  if (holder.is_allocating()) return false;
  return std::ranges::any_of(snapshot.programs, [&](const ProgramState& waiter) {
    if (waiter.phase != Phase::waiting || waiter.is_stopped) return false;
    return (waiter.is_allocating() || waiter.urgency != Urgency::request) &&
           waiter.competes_with(holder);
  });
}

}  // namespace vmm::run::policy
