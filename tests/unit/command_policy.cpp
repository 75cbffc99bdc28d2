// The policy of `vmm run`, on single snapshots.

#include <catch2/catch_test_macros.hpp>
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

}  // namespace
}  // namespace vmm::test::snapshots
