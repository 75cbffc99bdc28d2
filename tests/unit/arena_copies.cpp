// `copy` and `fill` of an arena, which know the state of each tag.

#include <catch2/catch_test_macros.hpp>
#include <cstddef>

#include "unit/arena_small.hpp"
#include "unit/waiting_thread.hpp"

namespace vmm::test {
namespace {

std::byte first_byte_of(const SmallRig& rig, const Buffer& buffer) {
  std::byte value{};
  rig.arena.copy(&value, buffer.data(), 1);
  return value;
}

TEST_CASE("an arena refuses to copy paused memory, and to write frozen memory") {
  SmallRig rig;
  const Buffer a = rig.arena.allocate(100, "a");
  const Buffer b = rig.arena.allocate(rig.page, "b");
  rig.arena.fill(a.data(), std::byte{1}, a.size());

  rig.arena.pause("a");
  CHECK_REFUSED(rig.arena.copy(b.data(), a.data(), 1), Cause::invalid_state, "\"a\" is paused");
  CHECK_REFUSED(rig.arena.copy(a.data(), b.data(), 1), Cause::invalid_state, "\"a\" is paused");
  CHECK_REFUSED(rig.arena.fill(a.data(), {}, 1), Cause::invalid_state, "\"a\" is paused");

  rig.arena.resume("a");
  rig.arena.freeze("a");
  CHECK_REFUSED(rig.arena.copy(a.data(), b.data(), 1), Cause::invalid_state, "\"a\" is frozen");
  CHECK_REFUSED(rig.arena.fill(a.data(), {}, 1), Cause::invalid_state, "\"a\" is frozen");
  rig.arena.copy(b.data(), a.data(), a.size());
  CHECK(first_byte_of(rig, b) == std::byte{1});
  CHECK(rig.arena.pause().released_bytes == 2 * rig.page);  // No refusal has left a tag pinned.
}

TEST_CASE("an arena refuses to copy past the end of a buffer, or of its committed pages") {
  SmallRig rig;
  const Buffer small = rig.arena.allocate(100);
  CHECK_REFUSED(rig.arena.fill(small.data(), {}, 101), Cause::invalid_argument, "outside the 100");

  GrowableBuffer growable = rig.arena.allocate_growable(4 * rig.page);
  growable.resize(rig.page);
  rig.arena.fill(growable.data(), {}, rig.page);
  CHECK_REFUSED(rig.arena.fill(growable.data(), {}, rig.page + 1), Cause::invalid_state,
                "not all committed");
}

TEST_CASE("a pause waits for a copy that has begun, and saves what it wrote") {
  Breakpoint in_fill;
  SmallRig rig;
  const Buffer buffer = rig.arena.allocate(rig.page, "a");
  rig.faults.before(Call::fill, [&] { in_fill.stop(); });
  WaitingThread filling{[&] { rig.arena.fill(buffer.data(), std::byte{7}, buffer.size()); }};
  CHECK(in_fill.is_reached());
  WaitingThread pausing{[&] { rig.arena.pause(); }};
  CHECK_FALSE(pausing.has_ended());
  in_fill.let_go();
  filling.join();
  pausing.join();
  CHECK(rig.backup_of(buffer.data(), 1).front() == std::byte{7});
}

TEST_CASE("a copy between two tags waits for the resume of both") {
  Breakpoint in_resume;
  SmallRig rig;
  const Buffer a = rig.filled(rig.page, "a", 1);
  const Buffer b = rig.filled(rig.page, "b", 2);
  rig.arena.pause();
  rig.faults.before(Call::create, [&] { in_resume.stop(); });
  const Transfer resuming = rig.arena.resume_async();
  CHECK(in_resume.is_reached());
  WaitingThread copying{[&] { rig.arena.copy(b.data(), a.data(), a.size()); }};
  CHECK_FALSE(copying.has_ended());
  in_resume.let_go();
  copying.join();
  CHECK(rig.has(b, pattern(rig.page, 1)));
}

TEST_CASE("a tag's hooks can copy its memory") {
  SmallRig rig;
  const Buffer buffer = rig.arena.allocate(rig.page, "a");
  std::byte seen{};
  rig.arena.configure("a", {.before_unmap = [&] { rig.arena.fill(buffer.data(), std::byte{3}, 1); },
                            .after_remap = [&] { seen = first_byte_of(rig, buffer); }});
  rig.arena.pause();
  rig.arena.resume();
  CHECK(seen == std::byte{3});
}

TEST_CASE("a callback's copy does not wait for a pause that may be waiting for the callback") {
  Breakpoint in_confirm;
  SmallRig rig;
  const Buffer a = rig.arena.allocate(rig.page, "a");
  const Buffer b = rig.arena.allocate(rig.page, "b");
  WaitingThread pausing{
      [&] { rig.arena.pause_with("a", {.confirm = [&] { in_confirm.stop(); }}); }};
  CHECK(in_confirm.is_reached());
  rig.arena.configure("b", {.before_unmap = [&] { rig.arena.copy(b.data(), a.data(), 1); }});
  CHECK_REFUSED(rig.arena.pause("b"), Cause::invalid_state, "a callback cannot wait");
  in_confirm.let_go();
}

}  // namespace
}  // namespace vmm::test
