// What a hand-over of memory between two processes needs of an arena.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a resume that waits for room takes it as it comes, and loses nothing without it") {
  const std::size_t chunks_to_come = GENERATE(2U, 3U);
  SmallRig rig;
  const Buffer buffer = rig.filled(4 * small::chunk, "a", 1);
  rig.arena.pause();
  std::size_t waits = 0;
  const auto wait_for_room = [&] {
    CHECK(rig.faults.bytes(Object::handle) == (waits + 1) * small::chunk);
    if (waits == chunks_to_come) return false;
    rig.faults.set_memory((++waits + 1) * small::chunk);
    return true;
  };
  rig.faults.set_memory(small::chunk);

  if (chunks_to_come == 3) {
    rig.arena.resume_with("a", {.wait_for_room = wait_for_room});
  } else {
    CHECK_THROWS_AS(rig.arena.resume_with("a", {.wait_for_room = wait_for_room}), OutOfMemory);
    CHECK(rig.arena.stats().resident_bytes == 0);
    rig.faults.set_memory(unlimited);
    rig.arena.resume();
  }
  CHECK(waits == chunks_to_come);
  CHECK(rig.has(buffer, pattern(buffer.size(), 1)));
}

TEST_CASE("a release takes the chunks that were prepared for it, whatever was allocated since") {
  SmallRig rig;
  const Buffer first = rig.filled(4 * small::chunk, "a", 1);
  rig.arena.prepare_release("a", 2 * small::chunk);
  CHECK(rig.arena.stats().backup_bytes == 2 * small::chunk);
  const Buffer second = rig.filled(4 * small::chunk, "a", 2);

  CHECK(rig.arena.release("a", 2 * small::chunk).released_bytes == 2 * small::chunk);
  CHECK(rig.arena.stats().backup_bytes == 2 * small::chunk);
  rig.arena.resume();
  CHECK(rig.has(first, pattern(first.size(), 1)));
  CHECK(rig.has(second, pattern(second.size(), 2)));
}

}  // namespace
}  // namespace vmm::test
