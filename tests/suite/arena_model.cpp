#include <catch2/catch_test_macros.hpp>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string>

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
  CHECK(walk.rig.faults.live(Object::reservation) == 0);
}

}  // namespace
}  // namespace vmm::test
