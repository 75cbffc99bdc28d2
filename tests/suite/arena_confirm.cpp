// A last chance to call off a pause or a resume.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "suite/arena_rig.hpp"

namespace vmm::test {
namespace {

[[noreturn]] void call_off() { throw Cancelled{}; }

TEST_CASE("a pause that is not confirmed loses nothing, not even what it was to discard") {
  RealRig rig;
  int remaps = 0;
  const Contents contents = GENERATE(Contents::keep, Contents::discard, Contents::zero);
  rig.arena.configure("a", {.contents = contents, .after_remap = [&] { ++remaps; }});
  const Buffer buffer = rig.filled(2 * rig.page, "a", 1);

  CHECK_THROWS_AS(rig.arena.pause_with("a", {.confirm = call_off}), Cancelled);
  CHECK_THROWS_AS(rig.arena.release_with("a", 1, {.confirm = call_off}), Cancelled);
  CHECK_FALSE(rig.arena.is_paused("a"));
  CHECK(rig.arena.stats().backup_bytes == 0);
  CHECK(remaps == 2);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a resume that is not confirmed gives the memory back and keeps the backup") {
  RealRig rig;
  const Buffer buffer = rig.filled(2 * rig.page, "a", 1);
  rig.arena.pause();

  CHECK_THROWS_AS(rig.arena.resume_with("a", {.confirm = call_off}), Cancelled);
  CHECK(rig.arena.stats().resident_bytes == 0);
  CHECK_THROWS_AS(rig.arena.resume_async_with("a", {.confirm = call_off}).wait(), Cancelled);
  CHECK(rig.has_saved(buffer, 1));
  rig.arena.resume_with("a", {.confirm = [&] { CHECK(holds(rig.gpu, buffer, 1)); }});
  CHECK_FALSE(rig.arena.is_paused("a"));
}

TEST_CASE("each call asks for one confirmation, even with nothing to do") {
  RealRig rig;
  const Buffer a = rig.filled(100, "a", 1);
  const Buffer b = rig.filled(100, "b", 2);
  int asked = 0;
  const auto count = [&] { ++asked; };
  for (int repeat = 0; repeat < 2; ++repeat) rig.arena.pause_with("a", {.confirm = count});
  for (int repeat = 0; repeat < 2; ++repeat) rig.arena.swap_with("b", "a", {.confirm = count});
  for (int repeat = 0; repeat < 2; ++repeat) rig.arena.resume_with("b", {.confirm = count});
  CHECK(asked == 6);
}

TEST_CASE("saving early calls confirm and takes the contents that it is given") {
  RealRig rig;
  rig.arena.configure("a", {.contents = Contents::discard});
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  const PauseOptions cancelled{.contents = Contents::keep, .confirm = [] { throw Cancelled{}; }};
  CHECK_THROWS_AS(rig.arena.prepare_with("a", cancelled), Cancelled);
  CHECK(rig.arena.stats().backup_bytes == 0);
  int calls = 0;
  const PauseOptions confirmed{.contents = Contents::keep, .confirm = [&] { ++calls; }};
  rig.arena.prepare_with("a", confirmed);
  CHECK(calls == 1);
  CHECK(rig.arena.stats().backup_bytes == rig.page);

  if (backend_kernels().load == nullptr && !device_is_host) return;
  CHECK_THROWS_AS(rig.arena.save_ahead_with("a", cancelled), Cancelled);
  rig.arena.save_ahead_with("a", confirmed);
  CHECK(calls == 2);
  CHECK(rig.arena.pause_with("a", confirmed).saved_bytes == 0);
}

}  // namespace
}  // namespace vmm::test
