#pragma once

// Programs that share GPUs under the policy of `vmm run`, in simulated time. Each does what the
// shim does: it publishes its standing, looks at the plan a little late, gets a request for room a
// little late too, and checks its own state again before it gives.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "policy/plan.hpp"
#include "policy/waits.hpp"

namespace vmm::test::simulation {

using namespace run::policy;
using run::Duration;
using run::excess;
using run::forever;
using run::Time;

inline constexpr std::uint64_t card = std::uint64_t{78} << 30U;
inline constexpr Duration tick = 10ms;

constexpr double seconds(Duration time) { return std::chrono::duration<double>{time}.count(); }
constexpr std::uint64_t of_card(double share) {
  return static_cast<std::uint64_t>(share * static_cast<double>(card));
}

/// Bytes in a tick, as measured on an H100: see docs/benchmarks.md.
struct Link {
  static constexpr std::uint64_t one_way = 500'000'000;
  static constexpr std::uint64_t both_ways = 360'000'000;
  static constexpr std::uint64_t while_pinning = 260'000'000;
  static constexpr std::uint64_t unchanged = 16 * one_way;
  /// For freeing or allocating blocks of 16 MiB. The driver alone is about four times as fast.
  static constexpr std::uint64_t without_copy = 2 * one_way;
};

/// A trainer has one burst of work, and a server many.
struct Script {
  std::uint64_t bytes = 0;  ///< On each of its GPUs.
  std::uint64_t cache = 0;  ///< The part of that which its allocator has free between steps.
  std::vector<std::size_t> gpus = {0};
  std::uint64_t allocations = 20;
  Duration start{};
  Duration works_from{};  ///< Until then it only allocates.
  Duration burst{};       ///< Of work, with its GPUs to itself.
  int bursts = 1;
  Duration pause{};   ///< After each burst.
  Duration period{};  ///< The least time from the start of one burst to the next.
  Duration queued_work = 100ms;
  Duration minimum_stay{};
  int priority = 0;
  std::uint64_t job = no_group;  ///< Its work is a collective operation of all that have this.
  bool writes_memory = true;
  Duration stopped_from = forever;
  Duration stopped_until{};
  Duration killed_at = forever;
  std::size_t slow_hand_over = unlimited;  ///< The number of one that takes it twice as long.
};

struct Record {
  Duration work{};
  Duration longest_wait{};
  Duration built_at = forever;  ///< When it had made its last allocation.
  Duration ended_at = forever;
  std::vector<Duration> delays;  ///< From the start of each burst to its first work.
  std::vector<Duration> hand_overs;
  std::uint64_t bytes_given = 0;
};

class Machine {
 public:
  Machine(std::size_t gpus, std::vector<Script> scripts, unsigned seed = 0,
          std::uint64_t capacity = card)
      : scripts_(std::move(scripts)), lives_(scripts_.size()), random_(seed) {
    world_.now = boot;
    world_.free.assign(gpus, capacity);
    world_.programs.resize(scripts_.size());
    for (std::size_t i = 0; i < scripts_.size(); ++i) {
      ProgramState& state = world_.programs[i];
      state.id = i;
      state.priority = scripts_[i].priority;
      state.group = scripts_[i].job;
      state.minimum_stay = scripts_[i].minimum_stay;
      state.last_use = state.stay_start = lives_[i].next_burst = boot + scripts_[i].start;
      for (const std::size_t gpu : scripts_[i].gpus) state.gpus.push_back({gpu});
      lives_[i].last_use = state.last_use;
    }
  }

  [[nodiscard]] Duration elapsed() const { return world_.now - boot; }
  [[nodiscard]] const Record& record(std::size_t program) const { return lives_[program].record; }
  [[nodiscard]] bool has_ended() const { return std::ranges::all_of(lives_, &Life::has_ended); }

  void step() {
    world_.now += tick;
    for (std::size_t i = 0; i < lives_.size(); ++i) {
      if (!lives_[i].has_ended) live(i);
    }
    look_at_plan();
    move_memory();
    compute();
  }

  /// False if some program has not ended by then.
  bool run_for(Duration most) {
    while (!has_ended() && elapsed() < most) step();
    return has_ended();
  }

 private:
  static constexpr Time boot = std::chrono::hours{1};
  static constexpr Duration polling_interval = 250ms;

  struct HandOver {
    std::vector<Gift> gifts;
    Rivals rivals;
    Time asked_at;  ///< When the request reaches the givers.
    Time agreed_at = forever;
    bool is_asked = false;
    bool is_agreed = false;
  };

  struct Life {
    std::uint64_t allocated = 0;
    std::uint64_t pinned = 0;   ///< Backup memory that it has.
    std::uint64_t emptied = 0;  ///< Of its cache, since it was last awake.
    std::uint64_t to_empty = 0;
    std::uint64_t allocations = 0;
    int bursts = 0;
    Time next_burst{};
    Time burst_start{};
    Time last_use{};
    Time looked_at{};
    Time look_at{};
    Duration work_left{};
    Duration waited{};
    bool is_saved = false;
    bool holds_back_call = false;
    bool has_ended = false;
    std::optional<HandOver> hand_over;
    Record record;
  };

  ProgramState& state(std::size_t program) { return world_.programs[program]; }

  void live(std::size_t i) {
    const Script& script = scripts_[i];
    Life& life = lives_[i];
    const bool is_done = life.bursts == script.bursts && life.work_left <= Duration{};
    if (is_done || elapsed() >= script.killed_at) return end(i);
    state(i).is_stopped = script.stopped_from <= elapsed() && elapsed() < script.stopped_until;
    if (state(i).is_stopped) return give_up_hand_over(i);

    life.waited = state(i).phase == Phase::running ? Duration{} : life.waited + tick;
    life.record.longest_wait = std::max(life.record.longest_wait, life.waited);
    if (life.work_left <= Duration{} && world_.now >= life.next_burst) {
      life.work_left = script.burst;
      life.burst_start = std::max(world_.now, boot + script.works_from);
      ++life.bursts;
    }
    if (life.holds_back_call) {
      life.last_use = world_.now;
      life.holds_back_call = !state(i).is_asleep && awaits_wake_of_peer(world_, state(i));
    }
    if (has_calls(i) && state(i).phase == Phase::running) ask_for_memory(i);
    if (state(i).is_asleep || state(i).phase != Phase::running) return;
    if (life.allocations == script.allocations)
      life.record.built_at = std::min(life.record.built_at, elapsed());
    const bool was_busy = state(i).is_busy;
    state(i).note_use(world_.now, life.last_use);
    if (was_busy && !state(i).is_busy) notify_waiters();
  }

  /// Its next call wakes it, or is its next allocation.
  void ask_for_memory(std::size_t i) {
    Life& life = lives_[i];
    ProgramState& own = state(i);
    const bool allocates = !own.is_asleep && life.allocations < scripts_[i].allocations;
    if (own.is_giving || life.holds_back_call || (!own.is_asleep && !allocates)) return;
    if (allocates)
      life.allocated = scripts_[i].bytes * ++life.allocations / scripts_[i].allocations;
    update_wanted(i);
    const auto fits = [&](const Usage& usage) { return usage.wanted <= world_.free[usage.gpu]; };
    if (allocates && std::ranges::all_of(own.gpus, fits)) {  // It does not look at the queue.
      for (Usage& usage : own.gpus) take(usage, usage.wanted);
      return;
    }
    own.join_queue(world_.now, allocates ? Purpose::allocation : Purpose::wake,
                   std::min(life.burst_start, world_.now) - life.last_use);
    life.looked_at = life.look_at = world_.now;
  }

  void update_wanted(std::size_t i) {
    for (Usage& usage : state(i).gpus) usage.wanted = lives_[i].allocated - usage.resident;
  }

  void take(Usage& usage, std::uint64_t most) {
    const std::uint64_t bytes = std::min({most, usage.wanted, world_.free[usage.gpu]});
    usage.resident += bytes;
    usage.wanted -= bytes;
    world_.free[usage.gpu] -= bytes;
  }

  void end(std::size_t i) {
    give_up_hand_over(i);
    for (Usage& usage : state(i).gpus) world_.free[usage.gpu] += usage.resident;
    state(i) = {};
    lives_[i].has_ended = true;
    lives_[i].record.ended_at = elapsed();
  }

  /// A waiter needs a moment to see it, so they do not all look at once.
  void notify_waiters() {
    for (Life& life : lives_) {
      life.look_at = std::min(life.look_at, world_.now + static_cast<int>(random_() % 2) * tick);
    }
  }

  void look_at_plan() {
    std::vector<Decision> decisions;
    for (std::size_t i = 0; i < lives_.size(); ++i) {
      Life& life = lives_[i];
      if (state(i).phase != Phase::waiting || state(i).is_stopped || world_.now < life.look_at)
        continue;
      rank_with_job(state(i), world_, state(i));
      count_wait(state(i), world_, state(i),
                 world_.now - std::exchange(life.looked_at, world_.now));
      // Those that look in the same tick see the same plan, which is out of date for all but one.
      if (decisions.empty()) decisions = plan(world_);
      life.look_at = std::min(world_.now + polling_interval, decisions[i].look_again_at);
      if (decisions[i].step != Step::take || state(i).is_giving) continue;
      check(state(i), decisions[i]);
      state(i).phase = Phase::taking;
      const Duration delay = static_cast<int>(random_() % 2) * tick;
      const std::vector<Gift>& gifts = decisions[i].gifts;
      life.hand_over = {gifts, rivals_of(world_, state(i), gifts), world_.now + delay};
    }
  }

  /// Throws unless the gifts complete the request, and take no more than it lacks.
  void check(const ProgramState& taker, const Decision& decision) const {
    for (const Usage& usage : taker.gpus) {
      std::uint64_t given = 0;
      for (const Gift& gift : decision.gifts) given += gift.gpu == usage.gpu ? gift.bytes : 0;
      if (given + world_.free[usage.gpu] < usage.wanted || given > usage.wanted)
        throw std::logic_error{"the gifts do not match the request"};
    }
    for (const Gift& gift : decision.gifts) {
      if (gift.offer == Offer::busy && world_.programs[gift.giver].priority > taker.priority)
        throw std::logic_error{"a busy program gives to one of a lower priority"};
    }
  }

  /// False if one of them refuses.
  bool ask_givers(std::size_t i, HandOver& hand_over) {
    Duration drain{};
    for (const Gift& gift : hand_over.gifts) {
      const ProgramState& giver = state(gift.giver);
      const Offer offer = offer_of(giver, state(i), world_.now);
      if (offer == Offer::none || giver.is_giving || giver.on(gift.gpu).resident < gift.bytes)
        return false;
      if (awaits_peer(gift.giver)) {
        state(gift.giver).unable_until = world_.now + retry_when_held_up;
        return false;
      }
      if (offer == Offer::busy) drain = std::max(drain, scripts_[gift.giver].queued_work);
    }
    for (const Gift& gift : hand_over.gifts) state(gift.giver).is_giving = true;
    hand_over.is_asked = true;
    hand_over.agreed_at = world_.now + drain;
    return true;
  }

  void agree(std::size_t i, HandOver& hand_over) {
    hand_over.is_agreed = true;
    for (const Gift& gift : hand_over.gifts) {
      ProgramState& giver = state(gift.giver);
      if (giver.is_busy && !giver.is_asleep && giver.phase == Phase::running)
        lives_[gift.giver].to_empty = scripts_[gift.giver].cache;
      if (!giver.is_asleep) giver.fall_asleep(world_.now, turn_after_giving(giver, state(i)));
      giver.is_asleep = true;
    }
  }

  void give_up_hand_over(std::size_t i) {
    if (!lives_[i].hand_over) return;
    if (lives_[i].hand_over->is_asked) {
      for (const Gift& gift : lives_[i].hand_over->gifts) state(gift.giver).is_giving = false;
    }
    lives_[i].hand_over.reset();
    state(i).phase = Phase::waiting;
    notify_waiters();
  }

  void move_memory() {
    std::vector<std::uint64_t> sharers(world_.free.size());
    for (std::size_t i = 0; i < lives_.size(); ++i) {
      for (const Usage& usage : state(i).gpus) sharers[usage.gpu] += lives_[i].hand_over ? 1U : 0U;
    }
    for (std::size_t i = 0; i < lives_.size(); ++i) {
      if (std::optional<HandOver>& hand_over = lives_[i].hand_over) advance(i, *hand_over, sharers);
      if (state(i).is_busy && !state(i).is_asleep) prepare_backups(i);
    }
  }

  void advance(std::size_t i, HandOver& hand_over, const std::vector<std::uint64_t>& sharers) {
    const auto is_lost = [&](const Gift& gift) {
      return lives_[gift.giver].has_ended || state(gift.giver).is_stopped;
    };
    if (std::ranges::any_of(hand_over.gifts, is_lost)) return give_up_hand_over(i);
    if (world_.now < hand_over.asked_at) return;
    if (!hand_over.is_asked && !ask_givers(i, hand_over)) return give_up_hand_over(i);
    if (world_.now < hand_over.agreed_at) return;
    if (!hand_over.is_agreed) agree(i, hand_over);

    const bool loads = state(i).is_asleep;
    const bool is_slow = lives_[i].record.hand_overs.size() == scripts_[i].slow_hand_over;
    const std::uint64_t slowness = is_slow ? 2 : 1;
    bool is_anything_coming = false;
    for (Usage& usage : state(i).gpus) {
      const auto gift = std::ranges::find_if(hand_over.gifts, [&](const Gift& each) {
        return each.gpu == usage.gpu && each.bytes != 0;
      });
      const bool is_given = gift != hand_over.gifts.end();
      const bool is_duplex = loads && is_given && !lives_[gift->giver].is_saved;
      const std::uint64_t rate =
          (is_duplex ? Link::both_ways : Link::one_way) / sharers[usage.gpu] / slowness;
      const bool is_refilling = usage.wanted <= lives_[i].emptied;
      const std::uint64_t load_rate = is_refilling ? Link::without_copy : rate;
      take(usage, loads ? load_rate : usage.wanted);
      if (is_given) give(*gift, rate);
      is_anything_coming |= is_given || (usage.wanted != 0 && world_.free[usage.gpu] != 0);
    }
    if (give_for_peers(i, hand_over)) return;
    if (std::ranges::none_of(state(i).gpus, &Usage::wanted)) return serve(i, hand_over);
    if (!is_anything_coming) give_up_hand_over(i);  // Another has allocated the free memory.
  }

  /// Advances the gifts for the other processes of its job. False if none is left.
  bool give_for_peers(std::size_t i, HandOver& hand_over) {
    bool is_any_left = false;
    for (Gift& gift : hand_over.gifts) {
      if (gift.bytes == 0 || std::ranges::count(scripts_[i].gpus, gift.gpu) != 0) continue;
      give(gift, Link::one_way);
      is_any_left = true;
    }
    return is_any_left;
  }

  void give(Gift& gift, std::uint64_t rate) {
    Life& life = lives_[gift.giver];
    Usage& usage = *std::ranges::find(state(gift.giver).gpus, gift.gpu, &Usage::gpu);
    const std::uint64_t away = life.allocated - usage.resident;
    if (life.is_saved) rate = Link::unchanged;
    if (away >= life.pinned) rate = std::min(rate, Link::while_pinning);
    if (life.to_empty != 0) rate = std::min(life.to_empty, Link::without_copy);
    const std::uint64_t bytes = std::min(gift.bytes, rate);
    if (life.to_empty != 0) {
      life.to_empty -= bytes;
      life.emptied += bytes;
    }
    if (bytes > usage.resident) throw std::logic_error{"a program gives more than it has"};
    usage.resident -= bytes;
    gift.bytes -= bytes;
    world_.free[gift.gpu] += bytes;
    life.pinned = std::max(life.pinned, away + bytes);
    life.record.bytes_given += bytes;
    update_wanted(gift.giver);
  }

  /// A busy program gets the host memory for what a sleeping neighbour would need.
  void prepare_backups(std::size_t i) {
    if (lives_.size() > 4) return;  // It is slow to simulate, and only shortens a first hand-over.
    for (const ProgramState& other : world_.programs) {
      if (other.is_asleep && lives_[i].pinned < excess(other.on(0).wanted, world_.free[0]))
        lives_[i].pinned += Link::while_pinning;
    }
  }

  void serve(std::size_t i, const HandOver& hand_over) {
    const Duration cost = world_.now + tick - hand_over.agreed_at;
    Life& life = lives_[i];
    if (state(i).is_asleep) life.is_saved = !scripts_[i].writes_memory;
    if (!hand_over.gifts.empty()) life.record.hand_overs.push_back(cost);
    life.emptied = life.to_empty = 0;
    life.holds_back_call = state(i).purpose == Purpose::wake && scripts_[i].job != no_group;
    const Rivals rivals = hand_over.rivals;
    give_up_hand_over(i);
    state(i).be_served(world_.now, cost, rivals);
    state(i).is_asleep = false;
    life.last_use = world_.now;
  }

  [[nodiscard]] bool has_calls(std::size_t i) const {
    const bool allocates = lives_[i].allocations < scripts_[i].allocations;
    return lives_[i].work_left > Duration{} && (allocates || elapsed() >= scripts_[i].works_from);
  }

  [[nodiscard]] bool is_working(std::size_t i) const {
    const ProgramState& own = world_.programs[i];
    return has_calls(i) && own.phase == Phase::running && !own.is_asleep && !own.is_stopped &&
           !lives_[i].has_ended && !lives_[i].holds_back_call;
  }

  /// Whether it has queued work that cannot end until another process of its job has its memory.
  [[nodiscard]] bool awaits_peer(std::size_t i) const {
    const auto computes = [&](std::size_t each) {
      return is_working(each) && lives_[each].allocations == scripts_[each].allocations;
    };
    if (scripts_[i].job == no_group || !computes(i)) return false;
    for (std::size_t peer = 0; peer < lives_.size(); ++peer) {
      if (scripts_[peer].job == scripts_[i].job && !lives_[peer].has_ended && !computes(peer))
        return true;
    }
    return false;
  }

  /// The driver divides a GPU's time evenly among the programs that have work on it.
  void compute() {
    std::vector<int> workers(world_.free.size());
    for (std::size_t i = 0; i < lives_.size(); ++i) {
      for (const Usage& usage : state(i).gpus) workers[usage.gpu] += is_working(i) ? 1 : 0;
    }
    for (std::size_t i = 0; i < lives_.size(); ++i) {
      if (!is_working(i)) continue;
      Life& life = lives_[i];
      life.last_use = world_.now;
      if (life.allocations < scripts_[i].allocations || awaits_peer(i)) continue;
      if (life.work_left == scripts_[i].burst)
        life.record.delays.push_back(world_.now - life.burst_start);
      int sharers = 1;
      for (const Usage& usage : state(i).gpus) sharers = std::max(sharers, workers[usage.gpu]);
      life.work_left -= tick / sharers;
      life.record.work += tick / sharers;
      life.next_burst =
          std::max(world_.now + scripts_[i].pause, life.burst_start + scripts_[i].period);
    }
  }

  const std::vector<Script> scripts_;
  std::vector<Life> lives_;
  Snapshot world_;
  std::mt19937 random_;
};

}  // namespace vmm::test::simulation
