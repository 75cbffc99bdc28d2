// The policy of `vmm run`, on single snapshots.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "policy/plan.hpp"
#include "policy/waits.hpp"

namespace vmm::test::snapshots {
namespace {

using namespace run::policy;

/// Programs stand in the queue in the order in which they are added.
struct Scene : Snapshot {
  explicit Scene(std::vector<std::uint64_t> free_by_gpu) {
    now = 1h;
    free = std::move(free_by_gpu);
    programs.reserve(8);  // So that references last.
  }

  ProgramState& add_idle(Usage usage) {
    ProgramState& program = programs.emplace_back();
    program.id = programs.size();
    program.is_busy = false;
    program.gpus = {usage};
    return program;
  }

  ProgramState& add_waiter(Usage usage) {
    ProgramState& program = add_idle(usage);
    program.is_asleep = true;
    program.join_queue(now, Purpose::wake, {});
    return program;
  }

  [[nodiscard]] Decision decision_of(const ProgramState& program) const {
    return plan(*this)[program.id - 1];
  }
};

TEST_CASE("nobody passes a taker whose request has not reached its giver yet") {
  Scene scene{{20}};
  ProgramState& holder = scene.add_idle({.resident = 80});
  ProgramState& first = scene.add_waiter({.wanted = 60});
  const ProgramState& second = scene.add_waiter({.wanted = 60});
  REQUIRE(scene.decision_of(first).step == Step::take);
  first.phase = Phase::taking;
  CHECK(scene.decision_of(second).step == Step::wait_ahead);
  holder.is_giving = true;
  CHECK(scene.decision_of(second).step == Step::wait_ahead);
}

TEST_CASE("a taker that waits for its giver's work does not hold up those that others can serve") {
  Scene scene{{0}};
  scene.add_idle({.resident = 60}).is_giving = true;
  scene.add_idle({.resident = 40});
  scene.add_waiter({.wanted = 60}).phase = Phase::taking;
  CHECK(scene.decision_of(scene.add_waiter({.wanted = 40})).step == Step::take);
}

TEST_CASE("nobody is put to sleep for an allocation while a cache may make the room") {
  Scene scene{{0}};
  ProgramState& holder = scene.add_idle({.resident = 100});
  holder.has_cache = true;
  ProgramState& waiter = scene.add_waiter({.wanted = 60});
  waiter.purpose = Purpose::allocation;
  CHECK(is_cache_wanted(scene, holder));
  CHECK(scene.decision_of(waiter).step == Step::wait_ahead);
  scene.now += patience_for_caches;
  CHECK(scene.decision_of(waiter).step == Step::take);
}

TEST_CASE("programs that wait for each other's contexts give them, from the back of the queue") {
  Scene scene{{50}};
  ProgramState& first = scene.add_waiter({.wanted = 60});
  scene.now += patience_for_contexts;
  CHECK_FALSE(must_give_context(scene, first));
  ProgramState& second = scene.add_waiter({.wanted = 60});
  CHECK_FALSE(must_give_context(scene, second));
  scene.now += patience_for_contexts;
  CHECK(must_give_context(scene, second));
  CHECK_FALSE(must_give_context(scene, first));

  second.is_in_deep_sleep = GENERATE(true, false);
  if (!second.is_in_deep_sleep) second.keeps_context_until = scene.now + 1s;
  CHECK_FALSE(must_give_context(scene, second));
  CHECK(must_give_context(scene, first));
  scene.free[0] = 60;
  CHECK_FALSE(must_give_context(scene, first));
}

TEST_CASE("a job wakes only once all its processes can") {
  Scene scene{{60, 0}};
  ProgramState& holder = scene.add_idle({.gpu = 1, .resident = 100});
  holder.minimum_stay = 2h;
  ProgramState& first = scene.add_waiter({.gpu = 0, .wanted = 60});
  ProgramState& second = scene.add_waiter({.gpu = 1, .wanted = 60});
  CHECK(scene.decision_of(first).step == Step::take);
  first.group = second.group = 1;
  CHECK(scene.decision_of(first).step == Step::wait_long);
  holder.minimum_stay = {};
  REQUIRE(scene.decision_of(first).gifts.size() == 1);
  CHECK(scene.decision_of(first).gifts[0].gpu == 1);
  CHECK(scene.decision_of(second).step == Step::wait_ahead);
}

TEST_CASE("a wake waits a while for a peer that stopped working at the same time") {
  Scene scene{{60, 60}};
  ProgramState& peer = scene.add_idle({.gpu = 1, .paused = 60});
  peer.is_asleep = true;
  ProgramState& waiter = scene.add_waiter({.gpu = 0, .wanted = 60});
  peer.group = waiter.group = 1;
  CHECK(scene.decision_of(waiter).step == Step::wait_ahead);
  (GENERATE(true, false) ? scene.now : waiter.last_use) += patience_for_peers;
  CHECK(scene.decision_of(waiter).step == Step::take);
}

TEST_CASE("a wake does not wait for a sleeping process that shares its GPU, or has no memory") {
  Scene scene{{60, 60}};
  ProgramState& other = scene.add_idle({.gpu = 0, .paused = GENERATE(0U, 60U)});
  other.is_asleep = true;
  ProgramState& waiter = scene.add_waiter({.gpu = 0, .wanted = 60});
  other.group = waiter.group = 1;
  CHECK(scene.decision_of(waiter).step == Step::take);
}

TEST_CASE("the processes of one group stop together, unless some share a GPU") {
  Scene scene{{0, 0}};
  const std::size_t gpu_of_peer = GENERATE(0U, 1U);
  for (const std::size_t gpu : {std::size_t{0}, gpu_of_peer}) {
    ProgramState& member = scene.add_idle({.gpu = gpu, .resident = 50});
    member.is_busy = gpu == 1;
    member.group = 1;
  }
  const Decision decision = scene.decision_of(scene.add_waiter({.gpu = 0, .wanted = 40}));
  CHECK(decision.gifts.size() == (gpu_of_peer == 0 ? 1 : 2));
}

}  // namespace
}  // namespace vmm::test::snapshots
