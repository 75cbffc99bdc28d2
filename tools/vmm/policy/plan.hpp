#pragma once

// Who gets memory when. Every waiter computes the same plan from what all have published, and acts
// only on its own part of it, so no process is in charge.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "policy/jobs.hpp"
#include "policy/offers.hpp"

namespace vmm::run::policy {

/// How long an allocation waits for other programs to empty their caches.
inline constexpr Duration patience_for_caches = 1s;

/// Memory that one program is to give on one GPU.
struct Gift {
  std::size_t giver;  ///< An index of the snapshot's programs.
  std::size_t gpu;
  std::uint64_t bytes;  ///< Zero for a process that only has to stop with the rest of its job.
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
        is_decided_(programs_.size()),
        decisions_(programs_.size()) {
    for (std::size_t i = 0; i < programs_.size(); ++i) {
      const ProgramState& program = programs_[i];
      for (const Usage& usage : program.gpus) {
        if (usage.resident != 0) holders_[usage.gpu].push_back(i);
      }
      peers_.push_back(peers_of(snapshot, program));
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
      if (!is_decided_[waiter]) serve(party_of(waiter));
    }
    return std::move(decisions_);
  }

 private:
  /// Waiters that get their memory together. The first asks the givers for all of them.
  using Party = std::vector<std::size_t>;

  /// With the other processes of its job, if they are all waiting to wake.
  [[nodiscard]] Party party_of(std::size_t waiter) const {
    const auto waits_to_wake = [&](std::size_t index) {
      return programs_[index].phase == Phase::waiting && programs_[index].purpose == Purpose::wake;
    };
    Party party{waiter};
    if (waits_to_wake(waiter))
      std::ranges::copy_if(peers_[waiter], std::back_inserter(party), waits_to_wake);
    return party;
  }

  void serve(const Party& party) {
    const Decision decision = decide(party);
    // The others wake once the first has freed their memory.
    const Step of_others = decision.gifts.empty() ? decision.step : Step::wait_ahead;
    for (const std::size_t member : party) {
      is_decided_[member] = true;
      decisions_[member] = {of_others, {}, decision.look_again_at};
      if (decision.step == Step::take) grant(member, decision.gifts);
      if (decision.step == Step::wait_ahead) close_gpus_of(member);
    }
    decisions_[party.front()] = decision;
  }

  [[nodiscard]] Decision decide(const Party& party) const {
    const ProgramState& taker = programs_[party.front()];
    Decision decision{.step = Step::take, .gifts = {}};
    std::map<std::size_t, std::uint64_t> wanted;  // By GPU.
    for (const std::size_t member : party) {
      if (is_engaged_[member]) decision.step = Step::wait_ahead;
      for (const Usage& usage : programs_[member].gpus) {
        if (usage.wanted != 0) wanted[usage.gpu] += usage.wanted;
      }
    }
    for (const auto& [gpu, bytes] : wanted)
      decision.step = std::max(decision.step, cover(party, {gpu, 0, bytes}, decision));
    if (decision.step == Step::take && !decision.gifts.empty() && awaits_caches(taker)) {
      decision.step = Step::wait_ahead;
      decision.look_again_at = taker.waiting_since + patience_for_caches;
    }
    if (decision.step == Step::take && awaits_peers(party.front(), decision))
      decision.step = Step::wait_ahead;
    if (decision.step != Step::take) decision.gifts.clear();
    add_peers_of_givers(party.front(), decision.gifts);
    return decision;
  }

  /// Adds the gifts for one GPU to `decision`, and returns the step that this GPU allows.
  Step cover(const Party& party, const Usage& usage, Decision& decision) const {
    std::vector<Gift> offers;
    std::uint64_t available_soon = snapshot_.free[usage.gpu];
    std::uint64_t available_later = 0;
    for (const std::size_t index : holders_[usage.gpu]) {
      if (std::ranges::count(party, index) != 0) continue;
      const std::uint64_t bytes = programs_[index].on(usage.gpu).resident;
      const Availability availability = availability_of_job(party.front(), index, decision);
      if (availability == Availability::now)
        offers.push_back({index, usage.gpu, bytes, offer_to(programs_[party.front()], index)});
      if (availability <= Availability::soon) available_soon += bytes;
      if (availability == Availability::later) available_later += bytes;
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

  enum class Availability : std::uint8_t {
    now,
    soon,   ///< It takes part in another hand-over.
    later,  ///< At the end of its turn, or of its minimum stay.
    unknown,
  };

  /// It also brings the time of `decision`'s next look forward, as does the next.
  Availability availability_of(std::size_t waiter, std::size_t index, Decision& decision) const {
    const ProgramState& holder = programs_[index];
    if (is_engaged_[index]) return Availability::soon;
    if (offer_to(programs_[waiter], index) != Offer::none) return Availability::now;
    const Time from = gives_from(holder, programs_[waiter]);
    if (from > snapshot_.now) decision.look_again_at = std::min(decision.look_again_at, from);
    const bool is_in_sight =
        holder.unable_until <= snapshot_.now && from <= snapshot_.now + longest_turn;
    return is_in_sight ? Availability::later : Availability::unknown;
  }

  Availability availability_of_job(std::size_t waiter, std::size_t holder,
                                   Decision& decision) const {
    Availability worst = availability_of(waiter, holder, decision);
    for (const std::size_t peer : stopping_with(waiter, holder))
      worst = std::max(worst, availability_of(waiter, peer, decision));
    return worst;
  }

  /// The processes that stop if `holder` gives to `waiter`: those of its job that are awake or
  /// waking, if it is awake itself. One that seems idle may still have queued work.
  [[nodiscard]] std::vector<std::size_t> stopping_with(std::size_t waiter,
                                                       std::size_t holder) const {
    const auto is_awake = [&](std::size_t index) {
      return !programs_[index].is_asleep || programs_[index].phase == Phase::taking;
    };
    std::vector<std::size_t> peers;
    if (is_awake(holder) && std::ranges::count(peers_[holder], waiter) == 0)
      std::ranges::copy_if(peers_[holder], std::back_inserter(peers), is_awake);
    return peers;
  }

  void add_peers_of_givers(std::size_t waiter, std::vector<Gift>& gifts) const {
    for (std::size_t i = 0, count = gifts.size(); i < count; ++i) {
      for (const std::size_t peer : stopping_with(waiter, gifts[i].giver)) {
        const std::optional<std::size_t> gpu = main_gpu_of(programs_[peer]);
        if (gpu && std::ranges::count(gifts, peer, &Gift::giver) == 0)
          gifts.push_back({peer, *gpu, 0, offer_to(programs_[waiter], peer)});
      }
    }
  }

  /// Whether a wake waits for a process of its job that is about to join the queue, or that is
  /// already asking the givers for it.
  bool awaits_peers(std::size_t waiter, Decision& decision) const {
    const ProgramState& taker = programs_[waiter];
    if (taker.purpose != Purpose::wake) return false;
    const Time patience_end = taker.waiting_since + patience_for_peers;
    return std::ranges::any_of(peers_[waiter], [&](std::size_t index) {
      const ProgramState& peer = programs_[index];
      const bool is_expected = snapshot_.now < patience_end && is_about_to_wake(peer, taker);
      if (is_expected) decision.look_again_at = std::min(decision.look_again_at, patience_end);
      const bool asks_for_it = peer.phase == Phase::taking && peer.purpose == Purpose::wake;
      return peer.is_giving || is_expected || (asks_for_it && !decision.gifts.empty());
    });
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
  std::vector<bool> is_decided_;                   // By program.
  std::vector<std::vector<std::size_t>> peers_;    // By program.
  std::vector<std::size_t> queue_;                 // With those that are taking.
  std::vector<Decision> decisions_;
};

/// The policy: what each waiting program does now, by its index.
inline std::vector<Decision> plan(const Snapshot& snapshot) { return Planner{snapshot}.run(); }

}  // namespace vmm::run::policy
