#pragma once

// What a program publishes about its turns, and how each event changes that. Nothing in this folder
// reads a clock, takes a lock or calls the driver. docs/turns.md gives the rules in prose.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "common/system.hpp"

namespace vmm::run::policy {

using namespace std::chrono_literals;

/// A turn lasts as long as this many hand-overs. Longer turns waste less time, and with shorter
/// ones no program gets as far ahead of another.
inline constexpr int hand_overs_per_turn = 17;
inline constexpr Duration shortest_turn = 200ms;
inline constexpr Duration longest_turn = 120s;
/// A program is idle once it has made no call for `Standing::idle_after`, which starts at this.
inline constexpr Duration shortest_idle_after = 100ms;
/// A call after a pause this long is a request, whatever the program did before.
inline constexpr Duration long_pause = 1s;
/// How long a program that has not managed to give is left alone.
inline constexpr Duration retry_when_held_up = 100ms;
inline constexpr Duration retry_after_failure = 5s;
inline constexpr Duration retry_after_failed_deep_sleep = 1min;

/// The two highest costs of a hand-over among the programs that take turns with one program.
struct RivalCosts {
  void add(Duration cost) {
    second = std::max(second, std::min(highest, cost));
    highest = std::max(highest, cost);
  }

  Duration highest{};
  Duration second{};
};

/// What a taker has seen, when it was granted its memory, of those that take turns with it.
struct Rivals {
  RivalCosts costs;
  Duration least_waited = forever;  ///< Of their `Standing::waited`.
  bool has_request_used_up_turn = false;
};

enum class Urgency : std::uint8_t {
  regular,
  request,  ///< It was idle, and has got something to do.
  overdue,  ///< It has lost a whole turn to the requests of others, and now ranks as one.
};

enum class Phase : std::uint8_t {
  running,  ///< It lacks nothing. It may be idle or asleep.
  waiting,  ///< It is in the queue.
  taking,   ///< The plan has granted its memory, which is on its way.
};

/// What a program waits for.
enum class Purpose : std::uint8_t { wake, allocation };

/// Why a program may be asked for memory. Those that come first are asked first.
enum class Offer : std::uint8_t {
  idle,
  waiting_behind,
  busy,           ///< Its turn is over, or the taker outranks it.
  waiting_ahead,  ///< It cannot be served yet, and gets the memory back as soon as it can.
  none,
};

struct Standing {
  /// In the queue, among those of one priority. The least comes first.
  using Place = std::pair<bool, Time>;
  [[nodiscard]] Place place() const { return {urgency == Urgency::regular, queued_at}; }

  /// It is the same for all who take turns together.
  [[nodiscard]] Duration turn_length() const {
    const Duration two_highest = rival_costs.highest + std::max(cost, rival_costs.second);
    return std::clamp(hand_overs_per_turn * two_highest / 2, shortest_turn, longest_turn);
  }

  /// Its allocator is then locked, so its cache cannot be emptied for others.
  [[nodiscard]] bool is_allocating() const {
    return phase != Phase::running && purpose == Purpose::allocation;
  }

  /// If so, its wake gets the room for filling them again.
  [[nodiscard]] bool has_emptied_caches() const { return refill_cost != Duration{}; }

  /// What it asks of each giver beyond what it lacks. The least is for the driver's own tables, and
  /// for kernels that are loaded at their first launch. A program that keeps allocating asks for
  /// more and more, so that it does not need a hand-over for each allocation.
  [[nodiscard]] std::uint64_t spare_bytes() const {
    constexpr std::uint64_t least = std::uint64_t{32} << 20U;
    return least << std::min<std::uint64_t>(allocations_in_a_row / 2, 4);
  }

  /// For a call that lacks memory. `pause` is how long the program had made none.
  void join_queue(Time now, Purpose wanted_for, Duration pause) {
    const bool is_request = slept_while_idle || pause >= long_pause;
    interrupt_turn(now);
    if (is_request || turn_left == Duration{}) {
      urgency = is_request ? Urgency::request : Urgency::regular;
      queued_at = now;
      turn_left = {};
    }
    passed_over = std::max(passed_over - (now - stay_start), Duration{});
    if (wanted_for == Purpose::wake || now >= stay_start + long_pause) allocations_in_a_row = 0;
    last_pause = pause;
    waiting_since = now;
    capturing_since = forever;
    purpose = wanted_for;
    phase = Phase::waiting;
  }

  /// For each look of a waiting call.
  void note_capture(Time now, bool is_capturing) {
    capturing_since = is_capturing ? std::min(capturing_since, now) : forever;
  }

  /// For a wait that has failed.
  void leave_queue() {
    turn_left = {};
    phase = Phase::running;
  }

  /// `measured` is how long the memory took to arrive.
  void be_served(Time now, Duration measured, const Rivals& rivals) {
    const Duration queued = std::max(now - measured - waiting_since, Duration{});
    const Duration paid = estimate_cost(measured);
    waited += queued;
    if (purpose == Purpose::wake && rivals.has_request_used_up_turn) turn_left = {};
    if (turn_left == Duration{}) {
      cost = paid;
      rival_costs = rivals.costs;
      begin_turn(queued, rivals.least_waited);
    } else if (purpose == Purpose::allocation) {  // One that grows has paid for all its steps.
      const Duration length_before = turn_length();
      cost += paid;
      turn_left += turn_length() - length_before;
    }
    if (purpose == Purpose::allocation) ++allocations_in_a_row;
    turn_end = now + std::exchange(turn_left, {});
    if (purpose == Purpose::wake) learn_from_pause(paid);
    slept_while_idle = false;
    refill_cost = {};
    note_wake(now);
    phase = Phase::running;
  }

  void note_wake(Time now) {
    stay_start = last_use = now;
    is_busy = true;
  }

  /// For a program that was awake. One that is interrupted has the rest of its turn afterwards.
  enum class Turn : std::uint8_t { ends, is_interrupted };
  void fall_asleep(Time now, Turn turn) {
    if (phase == Phase::running) {
      slept_while_idle = !is_busy;
      if (turn == Turn::is_interrupted) interrupt_turn(now);
    }
    turn_end = {};
    is_busy = false;
  }

  /// For a program that is awake. `use` is the last time at which it had a call or work in flight.
  void note_use(Time now, Time use) {
    const bool was_busy = std::exchange(is_busy, now < use + idle_after);
    if (is_busy && !was_busy && phase == Phase::running && use >= last_use + long_pause) {
      urgency = Urgency::request;
      queued_at = now;
      turn_end = now + turn_length();
      cost = {};
    }
    last_use = use;
  }

  Phase phase = Phase::running;
  Purpose purpose = Purpose::wake;
  Urgency urgency = Urgency::regular;
  bool is_busy = true;
  bool is_giving = false;
  bool has_cache = false;   ///< Emptying its own caches may free memory.
  bool has_failed = false;  ///< It could not save its memory when it was last asked.
  bool slept_while_idle = false;
  std::uint64_t allocations_in_a_row = 0;  ///< That have had to wait.

  Time queued_at{};  ///< It keeps this place, and its urgency, for the whole turn.
  Time waiting_since{};
  Time capturing_since = forever;  ///< Since when it has been waiting during a graph capture.
  Time turn_end{};
  Time stay_start{};  ///< When it started, or last got memory.
  Time last_use{};
  Time unable_until{};         ///< It is not asked to give before this.
  Time keeps_context_until{};  ///< After it has failed to go into a deep sleep.
  Duration minimum_stay{};
  Duration turn_left{};  ///< Of a turn that is interrupted.
  RivalCosts rival_costs;
  Duration cost{};         ///< Of the hand-overs that gave it its memory.
  Duration last_wake{};    ///< How long it took, or zero before the first.
  Duration refill_cost{};  ///< Of the caches that it has emptied for the last hand-over.
  Duration waited{};       ///< In all. Only its difference from that of a rival means something.
  Duration passed_over{};  ///< How long it has waited for requests, less how long it has run since.
  Duration idle_after = shortest_idle_after;
  Duration last_pause{};

 private:
  /// What later hand-overs of the same memory will take. One slow hand-over says little about that,
  /// and nor does a first, which may have had to pin host memory and load kernels. An allocation's
  /// always has to, and in small steps. Too low an estimate only makes one turn short.
  Duration estimate_cost(Duration measured) {
    if (purpose == Purpose::allocation) return measured / 4;
    const Duration latest = measured + refill_cost;
    const Duration before = std::exchange(last_wake, latest);
    return before == Duration{} ? latest / 2 : std::min(before, latest);
  }

  /// A program first catches up with its rivals, and then gets half a turn ahead. So each of two is
  /// ahead half of the time, and a turn that was too long or too short is made up for.
  void begin_turn(Duration queued, Duration least_waited) {
    // What it has waited before it met these rivals says nothing, and must not count for long.
    const Duration most_behind = queued + (urgency == Urgency::request ? 0s : turn_length());
    const Duration behind = std::clamp<Duration>(waited - least_waited, 0s, most_behind);
    if (least_waited != forever) waited = least_waited + behind;
    turn_left = urgency == Urgency::overdue
                    ? turn_length()
                    : std::clamp(turn_length() / 2 + behind, shortest_turn, turn_length());
  }

  void interrupt_turn(Time now) {
    turn_left = std::max(turn_left, std::exchange(turn_end, {}) - now);
  }

  /// A pause that is shorter than the way out and back was not worth a hand-over, as when a trainer
  /// waits for its data. Such a pause no longer counts as idle.
  void learn_from_pause(Duration hand_over) {
    const Duration round_trip = 2 * hand_over;
    if (slept_while_idle) {
      idle_after = last_pause < round_trip ? std::max(idle_after, 2 * last_pause)
                                           : idle_after - idle_after / 4;
    }
    idle_after = std::clamp(std::min(idle_after, round_trip), shortest_idle_after, longest_turn);
  }
};

// It is published a word at a time, so it must have no padding.
static_assert(std::has_unique_object_representations_v<Standing>);

}  // namespace vmm::run::policy
