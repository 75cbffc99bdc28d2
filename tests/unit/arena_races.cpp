// Calls that meet in a known order.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <optional>

#include "unit/arena_small.hpp"
#include "unit/waiting_thread.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a call that waits for several tags is not overtaken on one of them") {
  SmallRig rig;
  Breakpoint in_pause;
  rig.arena.configure("a", {.before_unmap = [&] { in_pause.stop(); }});
  const Buffer a = rig.filled(rig.page, "a", 1);
  const Buffer b = rig.filled(rig.page, "b", 2);
  const Transfer first = rig.arena.pause_async("a");
  CHECK(in_pause.is_reached());

  Report of_all;
  Report of_b;
  WaitingThread second{[&] { of_all = rig.arena.pause(); }};
  WaitingThread third{[&] { of_b = rig.arena.pause("b"); }};
  CHECK(rig.arena.allocate(1, "b"));  // Allocations do not queue behind them.
  in_pause.let_go();
  second.join();
  third.join();
  CHECK(of_all.released_bytes == rig.page);
  CHECK(of_b.released_bytes == 0);
}

TEST_CASE("a hook can change another tag while a call waits for both") {
  SmallRig rig;
  Breakpoint in_hook;
  rig.arena.configure("a", {.before_unmap = [&] {
                        in_hook.stop();
                        rig.arena.freeze("b");
                      }});
  const Buffer a = rig.filled(rig.page, "a", 1);
  const Buffer b = rig.filled(rig.page, "b", 2);
  const Transfer first = rig.arena.pause_async("a");
  CHECK(in_hook.is_reached());
  WaitingThread second{[&] { rig.arena.pause(); }};
  in_hook.let_go();
  second.join();
  CHECK(rig.arena.is_frozen("b"));
  CHECK(rig.arena.is_paused("b"));
}

TEST_CASE("an allocation that waits for a resume is served before the next pause") {
  Breakpoint in_resume;
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  rig.arena.pause();
  rig.faults.before(Call::create, [&] { in_resume.stop(); });
  const Transfer resuming = rig.arena.resume_async();
  CHECK(in_resume.is_reached());

  Buffer late;
  WaitingThread allocating{[&] { late = rig.arena.allocate(rig.page, "a"); }};
  WaitingThread pausing{[&] { rig.arena.pause(); }};
  in_resume.let_go();
  CHECK_NOTHROW(allocating.join());
  pausing.join();
  CHECK(rig.arena.stats().paused_bytes == 2 * rig.page);
}

TEST_CASE("two allocations cannot both take the last bytes above the margin") {
  Breakpoint in_create;
  SmallRig rig{{.margin = 2 * small::page}};
  rig.faults.set_memory(3 * rig.page);
  rig.faults.before(Call::create, [&] { in_create.stop(); });
  Buffer first;
  WaitingThread other{[&] { first = rig.arena.allocate(rig.page, "a"); }};
  CHECK(in_create.is_reached());
  CHECK_OUT_OF(rig.arena.allocate(rig.page, "b"), Resource::device, "margin");
  in_create.let_go();
  other.join();
  CHECK(rig.gpu.memory_info().free == 2 * rig.page);
}

TEST_CASE("access changes only after queued work has ended and while the tag is not writable") {
  enum class Change { freeze, unfreeze, configure, peer };
  const Change change = GENERATE(Change::freeze, Change::unfreeze, Change::configure, Change::peer);
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "w", 1);
  if (change == Change::unfreeze || change == Change::configure) rig.arena.freeze("w");
  const Stream stream{rig.gpu};
  const Checker reader;
  Gate gate{stream};
  reader.check(stream, buffer.data(), buffer.size(), 1);

  std::optional<std::size_t> reads_finished;
  bool was_writable = true;
  rig.faults.before(Call::synchronize_device, [&] { gate.open(); });
  rig.faults.before(Call::set_access, [&] {
    reads_finished = reader.finished();
    was_writable = rig.arena.is_writable(buffer.data());
  });
  switch (change) {
    case Change::freeze: rig.arena.freeze("w"); break;
    case Change::unfreeze: rig.arena.unfreeze("w"); break;
    case Change::configure: rig.arena.configure("w", {}); break;
    case Change::peer: rig.arena.set_access("w", Device<small::Fake>{1}, Access::read); break;
  }
  rig.faults.before(Call::synchronize_device, nullptr);
  CHECK(reads_finished == 1U);
  CHECK_FALSE(was_writable);
}

TEST_CASE("a call that leaves a tag frozen or writable does not touch its access") {
  SmallRig rig;
  const Buffer frozen = rig.filled(rig.page, "frozen", 1);
  const Buffer writable = rig.filled(rig.page, "writable", 2);
  rig.arena.freeze("frozen");
  const std::size_t before = rig.faults.calls(Call::set_access);
  rig.arena.freeze("frozen");
  rig.arena.configure("frozen", {.contents = Contents::frozen, .pack = true});
  rig.arena.unfreeze("writable");
  rig.arena.configure("writable", {.contents = Contents::frozen});
  CHECK(rig.faults.calls(Call::set_access) == before);
}

}  // namespace
}  // namespace vmm::test
