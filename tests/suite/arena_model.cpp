#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "model/threaded_walk.hpp"
#include "model/walk.hpp"

namespace vmm::test {
namespace {

std::uint64_t model_setting(const char* variable, std::uint64_t usual) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets a variable once tests run.
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoull(text) : usual;
}

// The seed fixes each choice. Whether a stream has passed a free also depends on timing.
TEST_CASE("random operations with failures agree with a simple model", "[model]") {
  require_device();
  const std::uint64_t seed = model_setting("VMM_MODEL_SEED", 1);
  const std::uint64_t steps = model_setting("VMM_MODEL_STEPS", 4000);
  std::cout << "VMM_MODEL_SEED=" << seed << " VMM_MODEL_STEPS=" << steps << '\n' << std::flush;

  model::Walk walk{seed};
  std::uint64_t step = 0;
  try {
    for (; step < steps; ++step) walk.step();
    walk.finish();
  } catch (const std::exception& error) {
    FAIL("seed " << seed << ", step " << step << " (" << walk.last_move << "): " << error.what());
  }
  std::cout << walk.rig.faults.calls() << " driver calls; " << walk.injected_failures
            << " operations failed by injection, and " << walk.shortages << " at a limit\n";
  CHECK(walk.rig.faults.live(Object::handle) == 0);
  CHECK(walk.rig.faults.live(Object::host_handle) == 0);
  CHECK(walk.rig.faults.live(Object::reservation) == 0);
}

// The seed fixes each thread's choices, but not the order among the threads.
TEST_CASE("random operations by several threads lose no byte and leave exact counters",
          "[threaded-model]") {
  require_device();
  const std::uint64_t seed = model_setting("VMM_MODEL_SEED", 1);
  const std::uint64_t steps = model_setting("VMM_MODEL_STEPS", 4000);
  constexpr std::size_t thread_count = 4;

  model::SharedArena shared;
  auto& arena = shared.rig.arena;
  std::deque<model::ThreadedWalk> walks;
  std::array<std::string, thread_count> failures;
  {
    std::vector<std::jthread> threads;
    threads.reserve(thread_count);
    for (std::size_t i = 0; i < thread_count; ++i) {
      threads.emplace_back([&, i, &walk = walks.emplace_back(shared, seed * thread_count + i)] {
        try {
          for (std::uint64_t step = 0; step < steps / thread_count; ++step) walk.step();
        } catch (const std::exception& error) {
          failures.at(i) = walk.last_move + std::string{": "} + error.what();
        }
      });
    }
  }
  CAPTURE(seed);
  for (const std::string& failure : failures) CHECK_BLANK(failure);
  std::cout << shared.comparisons << " comparisons by " << thread_count << " threads; "
            << shared.refusals << " calls met a paused or frozen tag, and " << shared.shortages
            << " ran out of memory\n";
  CHECK(shared.comparisons != 0);

  shared.rig.faults.heal();
  shared.quota.set_limit(unlimited);
  for (const char* name : shared.names) arena.set_limit(name, unlimited);
  arena.resume();
  for (std::size_t tag = 0; tag < shared.names.size(); ++tag) {
    Stats expected;
    for (model::ThreadedWalk& walk : walks) {
      CHECK_NOTHROW(walk.check_bytes(tag));
      expected += walk.live(tag);
    }
    const Stats stats = arena.stats(shared.names.at(tag));
    CHECK(stats.live_buffers == expected.live_buffers);
    CHECK(stats.live_bytes == expected.live_bytes);
  }
  CHECK(arena.stats().resident_bytes == shared.quota.used());
  CHECK(shared.rig.faults.bytes(Object::handle) == shared.quota.used());

  walks.clear();
  shared.rig.gpu.synchronize();
  arena.trim();
  arena.drop_backups();
  CHECK(arena.stats() == Stats{});
  CHECK(arena.host_bytes() == 0);
  CHECK(shared.rig.faults.live(Object::handle) == 0);
}

}  // namespace
}  // namespace vmm::test
