// Who waits for whom, and for how long.

#include <catch2/catch_test_macros.hpp>
#include <future>
#include <string>
#include <vector>

#include "unit/residency_small.hpp"
#include "unit/waiting_thread.hpp"

namespace vmm::test {
namespace {

TEST_CASE("an acquire that finds all the room leased times out, and names the leases") {
  SmallModels models{3};
  models.add_asleep("b", 2);
  models.add("a", 2);
  const Lease lease = models.residency.acquire("a");
  CHECK_REFUSED(models.residency.acquire("b", {.timeout = std::chrono::milliseconds{30}}),
                Cause::timed_out, "acquire model \"b\": timed out; model \"a\" is leased");
  CHECK_THROWS_AS(models.residency.acquire("b", {.check_cancelled = [] { throw Cancelled{}; }}),
                  Cancelled);
  const ModelStats stats = models.residency.stats("b");
  CHECK(stats.timeouts == 1);
  CHECK(stats.waiters == 0);
  CHECK(stats.wait_seconds >= 0.03);
  CHECK(std::async(std::launch::async, [&] { return models.is_intact("a"); }).get());
}

TEST_CASE("a model that can never fit is refused, and evicts nobody") {
  SmallModels models{8};
  models.add_asleep("large", 6);
  models.add("idle", 1);
  models.add("busy", 1);
  Lease lease = models.residency.acquire("busy");
  const AcquireOptions patient{.timeout = forever};

  SECTION("the quota") {
    models.quota.set_limit(5 * small::page);
    CHECK_OUT_OF(models.residency.acquire("large", patient), Resource::quota, "model \"large\"");
  }
  SECTION("the device") {
    models.faults.set_memory(5 * small::page);
    CHECK_OUT_OF(models.residency.acquire("large", patient), Resource::device, "model \"large\"");
  }
  SECTION("a pinned model") {
    models.add("pinned", 3, {.pinned = true});
    CHECK_OUT_OF(models.residency.acquire("large", patient), Resource::quota, "pinned");
  }
  SECTION("memory of no model, with no lease to wait for") {
    const Buffer other = models.arena.allocate(3 * small::page);
    lease.end();
    CHECK_OUT_OF(models.residency.acquire("large", patient), Resource::quota);
  }
  CHECK(models.residency.stats("idle").is_awake);
}

TEST_CASE("waiters are served in order, and those of one model share a wake") {
  SmallModels models{2};
  std::vector<std::string> woken;
  for (const std::string name : {"b", "c", "d"}) {
    models.add_asleep(name, 2, {}, {.after_remap = [&woken, name] { woken.push_back(name); }});
  }
  models.add("a", 2);
  Lease lease = models.residency.acquire("a");
  std::vector<std::future<void>> users;
  for (const std::string name : {"d", "b", "d", "c", "d"}) {
    const std::size_t waiters = models.residency.stats(name).waiters;
    users.push_back(std::async(std::launch::async, [&models, name] { models.use(name); }));
    REQUIRE(models.has_waiters(name, waiters + 1));
  }
  lease.end();
  for (std::future<void>& user : users) user.get();
  CHECK(woken == std::vector<std::string>{"d", "b", "c"});
  CHECK(models.residency.stats("d").wakes == 1);
  CHECK(models.residency.stats("d").misses == 3);
}

TEST_CASE("overlapping leases cannot starve a waiter") {
  SmallModels models{4};
  models.add_asleep("b", 2);
  models.add("a", 2);
  models.add("pinned", 1, {.pinned = true});
  Lease lease = models.residency.acquire("a");
  WaitingThread waiter{[&] { models.use("b"); }};
  REQUIRE(models.is_drained("a"));
  CHECK(std::async(std::launch::async, [&] { return models.is_intact("pinned"); }).get());

  lease = models.residency.acquire("a");  // The old lease lets this one pass, but only this one.
  CHECK_REFUSED(models.residency.acquire("a", {.timeout = Seconds{0}}), Cause::timed_out);
  WaitingThread later{[&] { models.use("a"); }};
  REQUIRE(models.has_waiters("a"));
  lease.end();
  waiter.join();
  later.join();
  CHECK(models.residency.stats("a").wakes == 1);
}

TEST_CASE("a thread that the queue is waiting for does not wait behind it") {
  SmallModels models{4};
  models.add_asleep("large", 4);
  models.add_asleep("draft", 1);
  models.add("a", 2);
  Lease lease = models.residency.acquire("a");
  WaitingThread waiter{[&] { models.use("large"); }};
  REQUIRE(models.has_waiters("large"));
  CHECK(models.is_intact("draft"));
  CHECK(models.is_intact("a"));
  CHECK_FALSE(waiter.has_ended());
  lease.end();
  waiter.join();
}

TEST_CASE("a minimum stay holds back a wake, but drains nobody") {
  SmallModels models{4};
  models.add_asleep("b", 3);
  models.add_asleep("a", 2, {.minimum_stay = Seconds{1000}});
  models.add("other", 1);
  models.use("a");
  const auto lease =
      std::async(std::launch::async, [&] { return models.residency.acquire("other"); }).get();
  WaitingThread waiter{[&] { models.use("b"); }};
  REQUIRE(models.has_waiters("b"));
  for (int i = 0; i < 30; ++i) {
    CHECK(models.residency.acquire("other", {.timeout = Seconds{0}}));
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  CHECK_FALSE(waiter.has_ended());
  models.residency.configure("a", {.minimum_stay = Seconds{0.1}});
  waiter.join();
  CHECK(models.resident_pages("a") == 0);
}

TEST_CASE("a prefetch wakes a model in the background, and never waits for a lease") {
  SmallModels models{3};
  models.add_asleep("b", 2);
  models.add("a", 2);
  Lease lease = models.residency.acquire("a");
  models.residency.prefetch("b");
  models.add_asleep("c", 1);
  models.use("c");  // It was behind the prefetch.
  lease.end();
  CHECK(models.residency.stats("b").wakes == 0);

  models.residency.prefetch("b");
  REQUIRE(comes_true([&] { return models.residency.stats("b").is_awake; }));
  CHECK(models.is_intact("b"));
  CHECK(models.residency.stats("b").misses == 0);

  models.faults.fail_all(Call::map);
  models.residency.prefetch("a");
  CHECK(comes_true([&] { return !models.rig.reports.messages().empty(); }));
}

TEST_CASE("an idle timeout evicts a model, but not under a lease") {
  SmallModels models{4};
  models.add("a", 2);
  models.add("b", 1);
  Lease lease = models.residency.acquire("a");
  models.residency.configure("a", {.idle_timeout = Seconds{0}});
  models.residency.configure("b", {.idle_timeout = Seconds{0.03}});
  REQUIRE(comes_true([&] { return models.resident_pages("b") == 0; }));
  CHECK(models.resident_pages("a") == 2);
  lease.end();
  CHECK(comes_true([&] { return models.resident_pages("a") == 0; }));
  CHECK(models.is_intact("a"));
}

}  // namespace
}  // namespace vmm::test
