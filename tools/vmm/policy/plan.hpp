#pragma once

// Who gets memory when. Every waiter computes the same plan from what all have published, and acts
// only on its own part of it, so no process is in charge.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "policy/offers.hpp"

namespace vmm::run::policy {

/// How long an allocation waits for other programs to empty their caches.
inline constexpr Duration patience_for_caches = 1s;

/// Memory that one program is to give on one GPU.
struct Gift {
  std::size_t giver;  ///< An index of the snapshot's programs.
  std::size_t gpu;
  std::uint64_t bytes;
  Offer offer;
};

enum class Step : std::uint8_t {
  take,        ///< The free memory and the gifts make up all that it wants, on every GPU.
  wait_ahead,  ///< It is next once the hand-overs under way have ended. Nobody may pass it.
  wait,        ///< It waits for a turn to end. Those behind it may pass, if they can.
  wait_long,   ///< No end is in sight, so those behind it may also borrow what it has.
};

struct Decision {
  Step step = Step::wait;
  std::vector<Gift> gifts;
  Time look_again_at = forever;  ///< When time alone may change the decision.
};

/// Goes through the queue once, and gives each waiter what those ahead of it have left.
class Planner {
 public:
  explicit Planner(const Snapshot& snapshot)
      : snapshot_(snapshot),
        programs_(snapshot.programs),
        free_(snapshot.free),
        is_closed_(free_.size()),
        holders_(free_.size()),
        is_engaged_(programs_.size()),
        decisions_(programs_.size()) {
    for (std::size_t i = 0; i < programs_.size(); ++i) {
      const ProgramState& program = programs_[i];
      for (const Usage& usage : program.gpus) {
        if (usage.resident != 0) holders_[usage.gpu].push_back(i);
      }
      if (program.is_stopped) continue;
      is_engaged_[i] = program.is_giving;
      if (program.phase == Phase::taking) grant(i, {});
      if (program.phase != Phase::running) queue_.push_back(i);
    }
    std::ranges::sort(
        queue_, [&](std::size_t a, std::size_t b) { return programs_[a].outranks(programs_[b]); });
  }

  [[nodiscard]] std::vector<Decision> run() && {
    for (const std::size_t waiter : queue_) {
      if (programs_[waiter].phase == Phase::taking) {
        // The plan cannot tell whom it has asked, so those behind it could get the same memory.
        if (!awaits_work_of_givers(programs_[waiter])) close_gpus_of(waiter);
        continue;
      }
      const Decision& decision = decisions_[waiter] = decide(waiter);
      if (decision.step == Step::take) grant(waiter, decision.gifts);
      if (decision.step == Step::wait_ahead) close_gpus_of(waiter);
    }
    return std::move(decisions_);
  }

 private:
  [[nodiscard]] Decision decide(std::size_t waiter) const {
    const ProgramState& taker = programs_[waiter];
    Decision decision{.step = is_engaged_[waiter] ? Step::wait_ahead : Step::take, .gifts = {}};
    for (const Usage& usage : taker.gpus) {
      if (usage.wanted != 0)
        decision.step = std::max(decision.step, cover(waiter, usage, decision));
    }
    if (decision.step == Step::take && !decision.gifts.empty() && awaits_caches(taker)) {
      decision.step = Step::wait_ahead;
      decision.look_again_at = taker.waiting_since + patience_for_caches;
    }
    if (decision.step != Step::take) decision.gifts.clear();
    return decision;
  }

  /// Adds the gifts for one GPU to `decision`, and returns the step that this GPU allows.
  Step cover(std::size_t waiter, const Usage& usage, Decision& decision) const {
    const ProgramState& taker = programs_[waiter];
    std::vector<Gift> offers;
    std::uint64_t available_soon = snapshot_.free[usage.gpu];
    std::uint64_t available_later = 0;
    for (const std::size_t index : holders_[usage.gpu]) {
      if (index == waiter) continue;
      const ProgramState& holder = programs_[index];
      const Gift whole{index, usage.gpu, holder.on(usage.gpu).resident, offer_to(taker, index)};
      if (is_engaged_[index] || whole.offer != Offer::none) {
        available_soon += whole.bytes;
        if (!is_engaged_[index]) offers.push_back(whole);
        continue;
      }
      const Time from = gives_from(holder, taker);
      if (from > snapshot_.now) decision.look_again_at = std::min(decision.look_again_at, from);
      if (holder.unable_until <= snapshot_.now && from <= snapshot_.now + longest_turn)
        available_later += whole.bytes;
    }
    if (available_soon + available_later < usage.wanted) return Step::wait_long;
    if (available_soon < usage.wanted) return Step::wait;
    if (is_closed_[usage.gpu]) return Step::wait_ahead;

    std::ranges::sort(offers, {}, [&](const Gift& gift) { return order_of(gift); });
    std::uint64_t lacking = excess(usage.wanted, free_[usage.gpu]);
    for (Gift gift : offers) {
      if (lacking == 0) break;
      gift.bytes = std::min(gift.bytes, lacking);
      lacking -= gift.bytes;
      decision.gifts.push_back(gift);
    }
    return lacking == 0 ? Step::take : Step::wait_ahead;
  }

  /// Memory that is taken from a waiter further ahead has to move again when that one is served.
  [[nodiscard]] Offer offer_to(const ProgramState& taker, std::size_t holder) const {
    const Offer offer = offer_of(programs_[holder], taker, snapshot_.now);
    const bool may_borrow =
        taker.urgency == Urgency::request || decisions_[holder].step == Step::wait_long;
    return offer != Offer::waiting_ahead || may_borrow ? offer : Offer::none;
  }

  /// Within a kind of offer, the lowest priority gives first. Then it is the one that has been idle
  /// longest, that is last in the queue, or that has been running longest.
  [[nodiscard]] std::tuple<Offer, int, Time, std::uint64_t> order_of(const Gift& gift) const {
    const ProgramState& giver = programs_[gift.giver];
    const Time time = gift.offer == Offer::idle   ? giver.last_use
                      : gift.offer == Offer::busy ? giver.turn_end
                                                  : -giver.queued_at;
    return {gift.offer, giver.priority, time, giver.id};
  }

  [[nodiscard]] bool awaits_caches(const ProgramState& taker) const {
    if (!taker.is_allocating()) return false;
    if (snapshot_.now >= taker.waiting_since + patience_for_caches) return false;
    return std::ranges::any_of(programs_, [&](const ProgramState& other) {
      return other.has_cache && !other.is_allocating() && !other.is_stopped &&
             taker.competes_with(other);
    });
  }

  /// Whether all of its givers have been asked, and are waiting for their work to end. That can
  /// take long, and their memory is then known to be promised.
  [[nodiscard]] bool awaits_work_of_givers(const ProgramState& taker) const {
    bool is_any_awake = false;
    for (const Usage& usage : taker.gpus) {
      if (usage.wanted == 0) continue;
      std::uint64_t promised = snapshot_.free[usage.gpu];
      for (const std::size_t index : holders_[usage.gpu]) {
        const ProgramState& holder = programs_[index];
        if (!holder.is_giving) continue;
        promised += holder.on(usage.gpu).resident;
        is_any_awake |= !holder.is_asleep;
      }
      if (promised < usage.wanted) return false;
    }
    return is_any_awake;
  }

  void grant(std::size_t taker, const std::vector<Gift>& gifts) {
    is_engaged_[taker] = true;
    for (const Gift& gift : gifts) is_engaged_[gift.giver] = true;
    for (const Usage& usage : programs_[taker].gpus) {
      free_[usage.gpu] = excess(free_[usage.gpu], usage.wanted);
    }
  }

  void close_gpus_of(std::size_t waiter) {
    for (const Usage& usage : programs_[waiter].gpus) {
      if (usage.wanted != 0) is_closed_[usage.gpu] = true;
    }
  }

  const Snapshot& snapshot_;
  const std::vector<ProgramState>& programs_;
  std::vector<std::uint64_t> free_;                // By GPU, less what has been granted.
  std::vector<bool> is_closed_;                    // By GPU: it is kept for a waiter further ahead.
  std::vector<std::vector<std::size_t>> holders_;  // By GPU.
  std::vector<bool> is_engaged_;                   // By program: it takes part in a hand-over.
  std::vector<std::size_t> queue_;                 // With those that are taking.
  std::vector<Decision> decisions_;
};

/// The policy: what each waiting program does now, by its index.
inline std::vector<Decision> plan(const Snapshot& snapshot) { return Planner{snapshot}.run(); }

}  // namespace vmm::run::policy
