// Work that a pause or a resume does while the link is busy.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <optional>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a pause copies into the memory that is pinned before it pins more") {
  const std::size_t new_one = GENERATE(0U, 1U);
  SmallRig rig;
  const char* const tags[] = {"a", "b"};
  for (const char* tag : tags) rig.arena.configure(tag, {.retain = true});
  const Buffer a = rig.filled(2 * rig.window, "a", 1);
  const Buffer b = rig.filled(2 * rig.window, "b", 2);
  rig.arena.prepare(tags[1 - new_one]);

  const std::size_t before = rig.faults.calls(Call::copy);
  std::optional<std::size_t> copies_before_pinning;
  rig.faults.before(Call::register_host, [&] {
    if (!copies_before_pinning) copies_before_pinning = rig.faults.calls(Call::copy) - before;
  });
  rig.arena.pause();
  rig.faults.before(Call::register_host, nullptr);
  CHECK(copies_before_pinning == 2U);
  rig.arena.resume();
  CHECK(holds(rig.gpu, a, 1));
  CHECK(holds(rig.gpu, b, 2));
}

TEST_CASE("a resume maps discarded memory beside its copies, unless it can be streamed") {
  const bool can_be_streamed = GENERATE(false, true);
  SmallRig rig;
  rig.arena.configure("kv", {.contents = Contents::zero});
  const Buffer kv = rig.filled(2 * rig.window, "kv", 1);
  const Buffer weights = rig.filled(2 * rig.window, "weights", 2);
  rig.arena.pause();

  std::optional<std::size_t> mapped_before_copying;
  rig.faults.before(Call::copy, [&] {
    if (!mapped_before_copying) mapped_before_copying = rig.faults.bytes(Object::mapping);
  });
  can_be_streamed ? rig.arena.resume_async().wait() : rig.arena.resume();
  rig.faults.before(Call::copy, nullptr);
  CHECK(mapped_before_copying == weights.size() + (can_be_streamed ? kv.size() : 0));
  CHECK(holds(rig.gpu, weights, 2));
  CHECK(rig.has(kv, Bytes(kv.size())));
}

TEST_CASE("a resume that runs out of memory beside its copies leaves every tag paused") {
  SmallRig rig;
  rig.arena.configure("kv", {.contents = Contents::discard});
  const Buffer kv = rig.arena.allocate(rig.window, "kv");
  const Buffer weights = rig.filled(rig.window, "weights", 1);
  rig.arena.pause();

  rig.faults.fail_nth(Call::create, 2);
  CHECK_THROWS_AS(rig.arena.resume(), OutOfMemory);
  CHECK(rig.arena.is_paused("weights"));
  CHECK(rig.faults.bytes(Object::handle) == 0);
  rig.arena.resume();
  CHECK(holds(rig.gpu, weights, 1));
}

}  // namespace
}  // namespace vmm::test
