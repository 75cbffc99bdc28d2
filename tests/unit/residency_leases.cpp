// What a lease forbids, and how a residency is set up and ends.

#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "unit/residency_small.hpp"
#include "unit/waiting_thread.hpp"

namespace vmm::test {
namespace {

static_assert(!std::is_copy_constructible_v<Lease<Host>>);
static_assert(std::is_nothrow_move_assignable_v<Lease<Host>>);

TEST_CASE("a copy in a model needs a lease, except in a hook") {
  SmallModels models{8};
  auto& arena = models.arena;
  const Buffer buffer = models.rig.filled(100, "kv", 1);
  models.residency.add("a", "kv");
  std::byte value{};
  CHECK_REFUSED(arena.copy(&value, buffer.data(), 1), Cause::invalid_state, "has no lease");
  CHECK_REFUSED(arena.copy(buffer.data(), &value, 1), Cause::invalid_state, "has no lease");
  CHECK_REFUSED(arena.fill(buffer.data(), value, 1), Cause::invalid_state, "has no lease");

  arena.configure("kv", {.before_unmap = [&] { arena.fill(buffer.data(), std::byte{7}, 1); }});
  models.residency.sleep("a");
  const Lease lease = models.residency.acquire("a");
  arena.copy(&value, buffer.data(), 1);
  CHECK(value == std::byte{7});
}

TEST_CASE("nothing pauses, freezes or removes a leased model") {
  SmallModels models{8};
  models.add("a", 2);
  models.add_asleep("b", 2);
  models.add("frozen", 1);
  models.arena.freeze("frozen");
  const Buffer other = models.rig.filled(100, "other", 1);
  Lease first = models.residency.acquire("a");
  Lease second = models.residency.acquire("a");
  const Lease on_frozen = models.residency.acquire("frozen");
  first.end();

  const auto check_leased = [](auto call) {
    CHECK_REFUSED(call(), Cause::invalid_state, "is leased");
  };
  auto& arena = models.arena;
  check_leased([&] { arena.pause("a"); });
  check_leased([&] { arena.pause(); });
  check_leased([&] { static_cast<void>(arena.pause_async("a")); });
  check_leased([&] { arena.release("a", 1); });
  check_leased([&] { arena.swap("a", "b"); });
  check_leased([&] { arena.freeze("a"); });
  check_leased([&] { arena.unfreeze("frozen"); });
  check_leased([&] { arena.configure("frozen", {}); });
  check_leased([&] { arena.remove_tag("a"); });
  check_leased([&] { arena.move_buffer(models.buffers["a"][0].data(), "other"); });
  check_leased([&] { models.residency.sleep("a"); });
  check_leased([&] { models.residency.remove("a"); });
  CHECK_FALSE(arena.is_paused("other"));
  CHECK(models.is_intact("a"));

  second = {};
  arena.pause("a");
  CHECK_FALSE(models.residency.stats("a").is_awake);
  CHECK(models.is_intact("a"));
}

TEST_CASE("a lease on an awake model makes no driver call") {
  SmallModels models{4};
  models.add("a", 2, {.idle_timeout = Seconds{1000}});
  const std::size_t calls = models.faults.calls();
  for (int i = 0; i < 100; ++i) {
    const Lease lease = models.residency.acquire_streamed("a");
    lease.block({}, models.buffers["a"][0]);
    lease.wait();
  }
  CHECK(models.faults.calls() == calls);
}

TEST_CASE("an acquire waits for a pause that has begun, and then wakes the model") {
  SmallModels models{4};
  Breakpoint in_hook;
  models.add("a", 2, {}, {.before_unmap = [&] { in_hook.stop(); }});
  const Transfer pause = models.arena.pause_async("a");
  REQUIRE(in_hook.is_reached());
  WaitingThread user{[&] { models.use("a"); }};
  CHECK_FALSE(user.has_ended());
  in_hook.let_go();
  user.join();
  CHECK(pause.wait().released_bytes == 2 * small::page);
  CHECK(models.residency.stats("a").wakes == 1);
  CHECK(models.is_intact("a"));
}

TEST_CASE("a streamed lease comes before the last bytes, in the order that was asked for") {
  Breakpoint in_wake;
  std::atomic<bool> is_waking = false;
  SmallModels models{4, {.on_progress = [&](std::size_t, std::size_t) {
                       if (is_waking) in_wake.stop();
                     }}};
  models.add_asleep("a", 3, {}, {.verify = true});  // So each buffer arrives after the one before.
  const Buffer& last = models.buffers["a"][2];
  is_waking = true;

  const Lease lease = models.residency.acquire_streamed("a", {.order = {{last.data(), unlimited}}});
  lease.block({}, last);
  CHECK(holds(models.rig.gpu, last, models.seed_of("a", 2)));
  CHECK_FALSE(models.residency.stats("a").is_awake);
  CHECK_REFUSED(models.residency.acquire("a", {.timeout = Seconds{0.01}}), Cause::timed_out,
                "its wake goes on");
  in_wake.let_go();
  lease.wait();
  CHECK(models.is_intact("a"));
}

TEST_CASE("no streamed lease comes from a wake that has stopped loading") {
  SmallModels models{4};
  Breakpoint in_hook;
  models.add_asleep("a", 1, {}, {.after_remap = [&] { in_hook.stop(); }});
  models.residency.prefetch("a");
  REQUIRE(in_hook.is_reached());
  CHECK_REFUSED(models.residency.acquire_streamed("a", {.timeout = Seconds{0}}), Cause::timed_out);
  in_hook.let_go();
  CHECK(models.is_intact("a"));
}

TEST_CASE("after a streamed wake has failed, the next waits for its leases and others go on") {
  Breakpoint in_wake;
  std::atomic<bool> fails = false;
  SmallModels models{8, {.on_progress = [&](std::size_t, std::size_t) {
                       if (!fails.exchange(false)) return;
                       in_wake.stop();
                       throw Cancelled{};
                     }}};
  models.add_asleep("a", 3);
  models.add_asleep("b", 3);
  fails = true;
  Lease lease = models.residency.acquire_streamed("a");
  lease.block({}, models.buffers["a"][0]);
  in_wake.let_go();
  CHECK_THROWS_AS(lease.wait(), Cancelled);
  CHECK_THROWS_AS(lease.block({}, models.buffers["a"][1]), Cancelled);

  WaitingThread next{[&] { models.use("a"); }};
  CHECK(models.is_intact("b"));
  CHECK_FALSE(next.has_ended());
  CHECK(holds(models.rig.gpu, models.buffers["a"][0], models.seed_of("a", 0)));
  lease.end();
  next.join();
  CHECK(models.is_intact("a"));
  CHECK(models.residency.stats("a").failed_wakes == 1);
}

TEST_CASE("a lease outlives its residency, which leaves the models as they are") {
  SmallRig rig;
  const Buffer weights = rig.filled(100, "a", 1);
  Lease<small::Fake> lease;
  {
    Residency residency{rig.arena};
    CHECK_REFUSED(Residency{rig.arena}, Cause::invalid_state, "has a residency already");
    residency.add("a", "a");
    lease = residency.acquire("a");
    Residency moved = std::move(residency);
    // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
    CHECK_REFUSED(residency.acquire("a"), Cause::invalid_state, "moved from");
  }
  CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "is leased");
  lease.end();
  CHECK_REFUSED(lease.wait(), Cause::invalid_state, "has ended");
  rig.arena.pause();

  Residency second{rig.arena};
  second.add("a", "a");
  lease = second.acquire("a");
  CHECK(holds(rig.gpu, weights, 1));
}

TEST_CASE("a model's tag can be removed and made again") {
  SmallModels models{4};
  models.add("a", 1);
  models.buffers["a"].clear();
  models.arena.remove_tag("a");
  const Lease lease = models.residency.acquire("a");
  const Buffer fresh = models.arena.allocate(1, "a");
  CHECK_REFUSED(models.arena.pause("a"), Cause::invalid_state, "is leased");
}

TEST_CASE("a residency refuses what makes no sense, and stays as it was") {
  SmallModels models{4};
  auto& residency = models.residency;
  models.add_asleep("a", 1);
  const Cause invalid = Cause::invalid_argument;
  CHECK_REFUSED(residency.add("a", "x"), invalid, "added already");
  CHECK_REFUSED(residency.add("b", {"x", "a"}), invalid, "tag \"a\" belongs to model \"a\"");
  CHECK_REFUSED(residency.add("b", Tags::all()), invalid, "must be named");
  CHECK_REFUSED(residency.add("b", "b", {.minimum_stay = Seconds{-1}}), invalid, "minimum_stay");
  CHECK_REFUSED(residency.configure("a", {.idle_timeout = Seconds{NAN}}), invalid, "idle_timeout");
  CHECK_REFUSED(residency.acquire("b"), invalid, "there is no model \"b\"");
  CHECK_REFUSED(residency.acquire("a", {.timeout = Seconds{-1}}), invalid, "timeout");
  CHECK_REFUSED(residency.acquire("a", {.order = {{&models, 1}}}), invalid, "the order");
  CHECK(residency.models() == std::vector<std::string>{"a"});

  residency.add("twice", {"t", "t"}, {.priority = 3});
  CHECK(residency.acquire("twice", {.timeout = forever}));
  CHECK(residency.options("twice").priority == 3);
  residency.remove("twice");
  CHECK_REFUSED(residency.stats("twice"), invalid);
  CHECK(models.is_intact("a"));
}

TEST_CASE("a hook cannot wait for a model") {
  SmallModels models{4};
  models.add_asleep("b", 1);
  models.add("a", 1, {}, {.before_unmap = [&] { models.use("b"); }});
  CHECK_REFUSED(models.residency.sleep("a"), Cause::invalid_state, "cannot wait for models");
  CHECK_REFUSED(models.arena.pause("a"), Cause::invalid_state, "cannot wait for models");
  models.use("b");
  models.residency.sleep("a");
  CHECK(models.is_intact("a"));
}

}  // namespace
}  // namespace vmm::test
