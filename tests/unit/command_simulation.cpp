// The policy of `vmm run`, on a simulated machine.

#include "unit/command_simulation.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

namespace vmm::test::simulation {
namespace {

Script trainer(double share, Duration work = forever) {
  return {.bytes = of_card(share), .burst = work};
}

Script server(double share, Duration period, Duration request = 120ms) {
  return {.bytes = of_card(share),
          .burst = request,
          .bursts = 1'000'000,
          .period = period,
          .writes_memory = false};
}

Script starting_at(Duration start, Script script) {
  script.start = start;
  return script;
}

/// Without the first, which includes the program's start.
double longest_delay(const Record& record) {
  REQUIRE(record.delays.size() > 10);
  return seconds(*std::max_element(record.delays.begin() + 1, record.delays.end()));
}

/// Runs them to their end, and returns the most work that one was ever ahead of another.
Duration run_and_compare(Machine& machine, std::size_t count) {
  Duration lead{};
  while (!machine.has_ended() && machine.elapsed() < 1h) {
    machine.step();
    Duration least = forever;
    Duration most{};
    for (std::size_t i = 0; i < count; ++i) {
      least = std::min(least, machine.record(i).work);
      most = std::max(most, machine.record(i).work);
    }
    lead = std::max(lead, most - least);
  }
  REQUIRE(machine.has_ended());
  return lead;
}

TEST_CASE("simulated trainers that need 1.3 cards lose little time, and keep level") {
  const auto [count, share, most_time] = GENERATE(table<std::size_t, double, double>(
      {{2, 0.65, 1.10}, {3, 0.433, 1.10}, {4, 0.325, 1.15}, {4, 0.335, 1.15}}));
  CAPTURE(count, share);
  // They allocate all at once, or one after another and then begin their work together.
  const Duration stagger = GENERATE(0s, 3s, 20s);
  CAPTURE(seconds(stagger));
  std::vector scripts(count, trainer(share, 90s));
  const Duration begin = stagger * static_cast<int>(count);
  for (std::size_t i = 0; i < count; ++i) {
    scripts[i].start = stagger * static_cast<int>(i);
    scripts[i].works_from = begin;
  }
  Machine machine{1, scripts};
  CHECK(seconds(run_and_compare(machine, count)) <= 9);
  CHECK(seconds(machine.elapsed() - begin) <= most_time * 90 * static_cast<double>(count));
}

TEST_CASE("two simulated trainers keep within 10% of their time and of each other in a short run") {
  const auto [gib, work] = GENERATE(table<std::uint64_t, Duration>({{16, 15s}, {78, 60s}}));
  const Duration pause = GENERATE(0ms, 500ms);
  const std::size_t slow_hand_over = GENERATE(unlimited, 0U, 1U, 2U);
  CAPTURE(gib, seconds(pause), slow_hand_over);
  // As in the benchmark, they build their models one after the other, and then begin together.
  const std::uint64_t capacity = gib << 30U;
  Script script{.bytes = capacity / 100 * 66, .works_from = 1h, .burst = work, .queued_work = 20ms};
  script.cache = script.bytes / 9;
  std::vector scripts{script, starting_at(2s, script)};
  scripts[0].slow_hand_over = slow_hand_over;
  Machine building{1, scripts, 0, capacity};
  building.run_for(10s);
  scripts[0].works_from = scripts[1].works_from = building.record(1).built_at + pause;

  Machine machine{1, scripts, 0, capacity};
  CHECK(seconds(run_and_compare(machine, 2)) / seconds(work) <= 0.10);
  CHECK(seconds(machine.elapsed() - scripts[1].start - pause) / seconds(2 * work) <= 1.10);
}

TEST_CASE("a simulated hand-over moves only the overflow, and the first is not much slower") {
  Machine machine{1, {trainer(0.65), starting_at(5s, trainer(0.65))}};
  machine.run_for(10min);
  const Record& first = machine.record(0);
  const Record& second = machine.record(1);
  REQUIRE(first.hand_overs.size() > 10);
  CHECK(second.bytes_given <= (first.hand_overs.size() + 1) * of_card(0.301));
  CHECK(first.hand_overs.front() <= 2 * first.hand_overs.back());
}

TEST_CASE("a simulated request beside a trainer waits under a second, and costs it under 15%") {
  Machine machine{1, {server(0.5, 10s), starting_at(1s, trainer(0.8))}};
  machine.run_for(10min);
  CHECK(longest_delay(machine.record(0)) <= 1);
  CHECK(seconds(machine.record(1).work) >= 0.85 * 599);
}

TEST_CASE("simulated requests go ahead of trainers that are taking turns") {
  Machine machine{1, {server(0.5, 10s), trainer(0.8), trainer(0.8), trainer(0.8)}};
  machine.run_for(30min);
  CHECK(longest_delay(machine.record(0)) <= 4);  // A hand-over that is under way, and its own.
  for (std::size_t i = 1; i < 4; ++i) CHECK(machine.record(i).work >= 6min);
}

TEST_CASE(
    "simulated requests that never cease do not starve a trainer, unless they have priority") {
  const int priority = GENERATE(0, 1);
  std::vector scripts{starting_at(2s, trainer(0.8)), server(0.6, 3s, 1s), server(0.6, 3s, 1s)};
  scripts[1].priority = scripts[2].priority = priority;
  Machine machine{1, scripts};
  machine.run_for(20min);
  if (priority == 0) {
    CHECK(machine.record(0).work >= 5min);
    CHECK(machine.record(0).longest_wait <= 1min);
  } else {
    CHECK(machine.record(0).work <= 10s);
  }
}

TEST_CASE("simulated trainers that pause for their data are not taken for idle") {
  const Script pausing{.bytes = of_card(0.65), .burst = 300ms, .bursts = 400, .pause = 150ms};
  Machine machine{1, {pausing, pausing}};
  run_and_compare(machine, 2);
  CHECK(seconds(machine.elapsed()) <= 1.10 * 2 * 400 * 0.45);
}

TEST_CASE("simulated small programs do not keep a large one waiting") {
  std::vector scripts{starting_at(10s, trainer(0.95))};
  for (int i = 0; i < 12; ++i) {
    scripts.push_back(starting_at(i * 300ms, trainer(0.1)));
    scripts.back().minimum_stay = 5s;
  }
  Machine machine{1, scripts};
  machine.run_for(20min);
  CHECK(machine.record(0).longest_wait <= 1min);
  CHECK(machine.record(0).work >= 5min);
}

TEST_CASE(
    "of two simulated waiters that get their chance together, the higher priority goes first") {
  Script holder = trainer(0.8, 1s);
  holder.bursts = 2;
  holder.pause = 1h;
  holder.priority = 2;
  Script waiter = starting_at(500ms, trainer(0.6, 1s));
  waiter.allocations = 1;
  Script preferred = waiter;
  preferred.priority = 1;
  for (unsigned seed = 0; seed < 50; ++seed) {
    CAPTURE(seed);
    Machine machine{1, {holder, waiter, preferred}, seed};
    while (machine.record(0).bytes_given < of_card(0.39)) machine.step();
    machine.run_for(machine.elapsed() + 100ms);
    CHECK(machine.record(1).hand_overs.empty());
    CHECK(machine.record(2).hand_overs.size() == 1);
  }
}

TEST_CASE("a minimum stay does not hold against a waiter that was passed") {
  ProgramState waiter;
  waiter.join_queue(100s, Purpose::wake, {});
  ProgramState holder;
  holder.minimum_stay = 1h;
  const Time arrival = GENERATE(90s, 110s);
  holder.join_queue(arrival, Purpose::wake, {});
  holder.be_served(arrival + 1s, 1s, {});
  CHECK(offer_of(holder, waiter, 120s) == (arrival > 100s ? Offer::busy : Offer::none));
}

TEST_CASE("a simulated waiter that cannot be served takes nothing, and holds up nobody") {
  Script keeper = trainer(0.5);
  keeper.priority = 1;
  Script large = starting_at(5s, trainer(0.8));
  large.allocations = 1;
  Machine machine{1, {keeper, server(0.05, 3s), large}};
  machine.run_for(5min);
  CHECK(machine.record(1).bytes_given == 0);
  CHECK(longest_delay(machine.record(1)) == 0);
  CHECK(machine.record(2).work == Duration{});
}

TEST_CASE("simulated jobs with collective operations get their turns as a whole", "[slow]") {
  const auto seed = GENERATE(range(0U, 100U));
  CAPTURE(seed);
  std::mt19937 random{seed};
  const std::size_t gpus = 2 + seed % 3;
  const std::uint64_t jobs = 2 + seed % 2;
  std::vector<Script> scripts;
  for (std::uint64_t job = 1; job <= jobs; ++job) {
    for (std::size_t gpu = 0; gpu < gpus; ++gpu) {
      // The processes differ in their sizes, and so in the lengths of their turns.
      Script script = trainer(0.4 + 0.01 * static_cast<double>(random() % 50), 2min);
      script.start = 30s * static_cast<int>(job - 1) + 100ms * static_cast<int>(random() % 20);
      script.gpus = {gpu};
      script.job = job;
      scripts.push_back(script);
    }
  }
  if (seed % 4 == 0) scripts.push_back(server(0.5, 30s));
  Machine machine{gpus, scripts, seed};
  machine.run_for(3min * static_cast<int>(jobs));
  for (std::size_t i = 0; i < jobs * gpus; ++i) {
    CAPTURE(i);
    CHECK(machine.record(i).ended_at != forever);
    CHECK(seconds(machine.record(i).longest_wait) <= 60 * static_cast<double>(jobs - 1));
  }
}

/// Trainers and servers of all sizes. One in five uses two GPUs, or all.
class RandomScripts {
 public:
  static constexpr std::size_t gpus = 8;

  explicit RandomScripts(unsigned seed) : random_(seed) {}

  [[nodiscard]] bool one_in(unsigned count) { return random_() % count == 0; }
  [[nodiscard]] Duration time(Duration least, Duration most) {
    return least + (most - least) / 1000 * static_cast<int>(random_() % 1000);
  }

  [[nodiscard]] Script next() {
    Script script = trainer(0.02 + 0.001 * static_cast<double>(random_() % 880));
    if (one_in(2)) {
      script.burst = time(50ms, 1s);
      script.bursts = 1'000'000;
      script.pause = time(50ms, 2min);
      script.writes_memory = false;
    }
    script.gpus = {random_() % gpus};
    const std::size_t count = !one_in(5) ? 1 : one_in(4) ? gpus : 2;
    while (script.gpus.size() < count) script.gpus.push_back((script.gpus.back() + 1) % gpus);
    script.allocations = 1 + random_() % 20;
    script.start = time(0s, 1min);
    script.queued_work = time(10ms, 500ms);
    if (one_in(10)) script.minimum_stay = time(0s, 5s);
    return script;
  }

 private:
  std::mt19937 random_;
};

std::size_t count_rivals(const std::vector<Script>& scripts, const Script& script) {
  return static_cast<std::size_t>(std::ranges::count_if(scripts, [&](const Script& other) {
    return std::ranges::find_first_of(other.gpus, script.gpus) != other.gpus.end();
  }));
}

TEST_CASE("of up to 100 simulated programs that never end, none waits longer than a round",
          "[slow]") {
  const auto seed = GENERATE(range(0U, 4U));
  CAPTURE(seed);
  RandomScripts random{seed};
  std::vector<Script> scripts(std::size_t{25} * (seed + 1));
  for (Script& script : scripts) script = random.next();
  Machine machine{RandomScripts::gpus, scripts, seed};
  machine.run_for(40min);

  // The slowest hand-over moves a whole card, and pins its host memory.
  constexpr Duration slowest = card / Link::while_pinning * tick;
  constexpr Duration turn = hand_overs_per_turn * slowest + slowest;
  Duration work{};
  for (std::size_t i = 0; i < scripts.size(); ++i) {
    CAPTURE(i);
    const Record& record = machine.record(i);
    const auto rivals = static_cast<int>(count_rivals(scripts, scripts[i]));
    CHECK(seconds(record.longest_wait) <= seconds(std::min<Duration>(rivals * turn, 15min)));
    CHECK(record.work > Duration{});
    work += record.work * static_cast<int>(scripts[i].gpus.size());
  }
  CHECK(seconds(work) >= 0.5 * RandomScripts::gpus * seconds(machine.elapsed()));
}

TEST_CASE("100 simulated programs all end, whatever their priorities and whoever is stopped",
          "[slow]") {
  const auto seed = GENERATE(range(0U, 8U));
  CAPTURE(seed);
  RandomScripts random{seed};
  std::vector<Script> scripts(100);
  for (Script& script : scripts) {
    script = random.next();
    script.bursts = std::min(script.bursts, 5);
    if (script.bursts == 1) script.burst = random.time(5s, 30s);
    script.priority = random.one_in(5) ? 1 : random.one_in(5) ? -1 : 0;
    if (random.one_in(10)) script.killed_at = random.time(0s, 5min);
    if (!random.one_in(5)) continue;
    script.stopped_from = random.time(0s, 3min);
    script.stopped_until = script.stopped_from + random.time(0s, 1min);
  }
  CHECK(Machine{RandomScripts::gpus, scripts, seed}.run_for(20min));
}

}  // namespace
}  // namespace vmm::test::simulation
