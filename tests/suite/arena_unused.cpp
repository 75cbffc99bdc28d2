// Bytes that one pause leaves out.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <vector>

#include "suite/arena_rig.hpp"

namespace vmm::test {
namespace {

TEST_CASE("unused bytes are left out of one pause and saved by the next") {
  RealRig rig;
  rig.arena.configure("a", {.detect_changes = GENERATE(false, true)});
  const Buffer buffer = rig.filled(2 * rig.page, "a", 1);
  std::vector<ByteRange> unused{{byte_at(buffer.data(), rig.page + 100), rig.page},
                                {byte_at(buffer.data(), rig.page), 200},
                                {nullptr, 0}};

  CHECK(rig.arena.pause_with("a", {[&] { return unused; }}).kept_bytes == rig.page);
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer.data(), rig.page, 1));

  upload(rig.gpu, buffer, 2);
  CHECK(rig.arena.pause("a").kept_bytes == buffer.size());
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer.data(), buffer.size(), 2));
}

TEST_CASE("unused bytes are listed after the hook, while only their tag is not writable") {
  RealRig rig;
  const Buffer buffer = rig.filled(100, "a", 1);
  const Buffer other = rig.filled(100, "b", 2);
  std::vector<bool> writable;
  const auto look = [&] {
    writable.push_back(rig.arena.is_writable(byte_at(buffer.data(), 99)));
    CHECK(rig.arena.is_writable(other.data()));
    CHECK(rig.arena.is_writable(&writable));
    return std::vector<ByteRange>{};
  };
  rig.arena.configure("a", {.before_unmap = look, .after_remap = look});

  rig.arena.pause_with("a", {look});
  look();
  rig.arena.resume();
  rig.arena.freeze("a");
  look();
  CHECK(writable == std::vector{true, false, false, true, false});
}

TEST_CASE("a pause whose list of unused bytes fails leaves the tag as it was") {
  RealRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  rig.arena.configure("b", {});
  const PauseOptions throwing{[]() -> std::vector<ByteRange> { throw Cancelled{}; }};
  const PauseOptions endless{[&] { return std::vector{ByteRange{buffer.data(), unlimited}}; }};

  CHECK_THROWS_AS(rig.arena.prepare_with("a", throwing), Cancelled);
  CHECK_THROWS_AS(rig.arena.swap_with("a", "b", throwing), Cancelled);
  CHECK_REFUSED(rig.arena.pause_with("a", endless), Cause::invalid_argument, "find_unused");
  CHECK(rig.arena.is_writable(buffer.data()));
  CHECK(holds(rig.gpu, buffer.data(), buffer.size(), 1));
}

}  // namespace
}  // namespace vmm::test
