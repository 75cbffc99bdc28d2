// The hooks of a whole arena.

#include <catch2/catch_test_macros.hpp>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "unit/residency_small.hpp"
#include "vmm/arena_group.hpp"

namespace vmm::test {
namespace {

using HookLines = std::vector<std::string>;

/// Has an arena's hooks write down the tags that they get, and their states.
class HookLog {
 public:
  explicit HookLog(PausableArena<small::Fake>& arena) : arena_(arena) {
    arena.set_hooks({.before_unmap = [this](const HookLines& tags) { add("before", tags); },
                     .after_change = [this](const HookLines& tags) { add("after", tags); }});
  }

  void add(std::string line, const HookLines& tags = {}) {
    for (const std::string& tag : tags) {
      line += " " + tag + (arena_.is_paused(tag) ? ":paused" : "");
      line += arena_.is_frozen(tag) ? ":frozen" : "";
    }
    lines_.push_back(std::move(line));
  }

  [[nodiscard]] HookLines take() { return std::exchange(lines_, {}); }

 private:
  PausableArena<small::Fake>& arena_;
  HookLines lines_;
};

TEST_CASE("the arena's hooks run once for each change and inside the tags' own") {
  SmallRig rig;
  const Buffer a = rig.filled(300 * small::page, "a", 1);
  const Buffer b = rig.filled(1000, "b", 2);
  HookLog log{rig.arena};
  rig.arena.configure("b", {.before_unmap = [&] { log.add("own before"); },
                            .after_remap = [&] { log.add("own after"); }});
  rig.arena.release("a", 1);
  CHECK(log.take() == HookLines{"before a", "after a:paused"});
  rig.arena.pause();
  CHECK(log.take() == HookLines{"own before", "before a:paused b", "after a:paused b:paused"});
  rig.arena.pause();
  CHECK(log.take().empty());
  rig.arena.resume_async("a").wait();
  CHECK(log.take() == HookLines{"after a"});
  rig.arena.swap("a", "b");
  CHECK(log.take() == HookLines{"before a", "after a:paused b", "own after"});
  ArenaGroup<small::Fake>{{&rig.arena}}.resume("a");
  CHECK(log.take() == HookLines{"after a"});
}

TEST_CASE("after_change follows freezing and removing and may allocate") {
  SmallRig rig;
  Buffer buffer = rig.filled(1000, "a", 1);
  HookLog log{rig.arena};
  rig.arena.freeze("a");
  rig.arena.unfreeze("a");
  rig.arena.configure("a", {});
  rig.arena.freeze("a");
  rig.arena.configure("a", {});
  CHECK(log.take() == HookLines{"after a:frozen", "after a", "after a:frozen", "after a"});
  rig.arena.pause();
  buffer = {};
  static_cast<void>(log.take());
  rig.arena.remove_tag("a");
  CHECK(log.take() == HookLines{"after a"});
  CHECK(rig.arena.tags().empty());

  rig.arena.configure("a", {});
  rig.arena.set_hooks({.after_change = [&](const HookLines&) { buffer = rig.filled(10, "a", 2); }});
  rig.arena.remove_tag("a");
  rig.arena.set_hooks({});
  rig.arena.pause("a");
  CHECK(rig.has_saved(buffer, 2));
}

TEST_CASE("after_change runs whichever driver call fails") {
  sweep({small_machine}, [](Trial& trial) {
    Rig<small::Fake> rig;
    const Buffer a = rig.filled(1000, "a", 1);
    const Buffer b = rig.filled(1000, "b", 2);
    rig.arena.pause("b");
    HookLog log{rig.arena};
    trial.attempt([&] { rig.arena.swap("a", "b"); });
    const HookLines seen = log.take();
    log.add("before a");
    log.add("after", {"a", "b"});
    CHECK(seen == log.take());
  });
}

TEST_CASE("an arena's hook that throws fails a pause but does not undo a resume") {
  SmallRig rig;
  const Buffer buffer = rig.filled(1000, "a", 1);
  int remaps = 0;
  const auto cancel = [](const HookLines&) { throw Cancelled{}; };
  rig.arena.configure("a", {.after_remap = [&] { ++remaps; }});
  rig.arena.set_hooks({.before_unmap = cancel});
  CHECK_THROWS_AS(rig.arena.pause(), Cancelled);
  CHECK_FALSE(rig.arena.is_paused("a"));
  rig.arena.set_hooks({});
  rig.arena.pause();
  rig.arena.set_hooks({.after_change = cancel});
  CHECK_THROWS_AS(rig.arena.resume(), Cancelled);
  CHECK(remaps == 2);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a residency runs the arena's hooks and gives no lease before after_change ends") {
  SmallModels models{100};
  const Buffer buffer = models.small_rig.filled(4 * small::page, "a", 1);
  models.residency.add("a", "a");
  HookLog log{models.arena};
  {
    const auto lease = models.residency.acquire("a");
    CHECK_REFUSED(models.arena.pause(), Cause::invalid_state, "leased");
    CHECK(log.take().empty());
  }
  models.residency.sleep("a");
  models.use("a");
  CHECK(log.take() == HookLines{"before a", "after a:paused", "after a"});

  models.arena.set_hooks(
      {.find_unused = [&] { return std::vector<ByteRange>{{buffer.data(), 3 * small::page}}; }});
  models.residency.sleep("a");
  CHECK(models.arena.stats().backup_bytes == small::page);

  std::future<void> user;
  models.arena.set_hooks({.after_change = [&](const HookLines&) {
    user = std::async(std::launch::async, [&] { models.use("a"); });
    CHECK(models.has_waiters("a"));
  }});
  models.arena.resume();
  user.get();
}

}  // namespace
}  // namespace vmm::test
