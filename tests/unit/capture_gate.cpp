#include "vmm/capture_gate.hpp"

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "support/child.hpp"
#include "unit/residency_small.hpp"
#include "unit/waiting_thread.hpp"
#include "vmm/deep_sleep.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a call that waits for a capture has not locked its tag or run a hook") {
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  std::atomic<int> hooks{0};
  rig.arena.configure("a", {.before_unmap = [&] { ++hooks; }});
  std::function<void()> call;
  SECTION("a pause") {
    call = [&] { rig.arena.pause("a"); };
  }
  SECTION("a pause in the background") {
    call = [&] { rig.arena.pause_async("a").wait(); };
  }
  SECTION("a release") {
    call = [&] { rig.arena.release("a", 1); };
  }
  SECTION("a freeze") {
    call = [&] { rig.arena.freeze("a"); };
  }
  std::optional<AnnouncedCapture> announced{rig.gpu.captures()};
  WaitingThread other{call};
  const Buffer made = rig.arena.allocate(rig.page, "a");
  rig.arena.update("a", [](TagOptions& options) { options.retain = true; });
  CHECK(hooks == 0);
  CHECK_FALSE(other.has_ended());
  announced.reset();
  other.join();
  CHECK((rig.arena.is_paused("a") || rig.arena.is_frozen("a")));
}

TEST_CASE("captures and exclusions take turns in the order of their arrival") {
  const CaptureGate gate;
  Breakpoint in_exclusion;
  std::optional<AnnouncedCapture> first{gate};
  WaitingThread excluding{[&] {
    const CaptureExclusion outer{gate};
    in_exclusion.stop();
    const CaptureExclusion inner{gate};
  }};
  WaitingThread second{[&] { const AnnouncedCapture announced{gate}; }};
  {
    const AnnouncedCapture nested{gate};
  }
  CHECK_FALSE(second.has_ended());
  std::thread{[&] { first.reset(); }}.join();
  CHECK(in_exclusion.is_reached());
  CHECK_FALSE(second.has_ended());
  in_exclusion.let_go();
  excluding.join();
  second.join();
}

TEST_CASE("a hook can capture and exclude while another call waits for its tag") {
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  std::optional<WaitingThread> pausing;
  rig.arena.configure("a", {.after_remap = [&] {
                        if (pausing) return;
                        pausing.emplace([&] { rig.arena.pause("a"); });
                        {
                          const CaptureExclusion exclusion{rig.gpu.captures()};
                        }
                        const AnnouncedCapture announced{rig.gpu.captures()};
                      }});
  rig.arena.pause("a");
  rig.arena.resume("a");
  REQUIRE(pausing);
  pausing->join();
  CHECK(rig.arena.is_paused("a"));
}

TEST_CASE("an eviction waits for a capture whose thread uses an awake model") {
  SmallModels models{2};
  models.add("a", 2);
  models.add("b", 2);
  std::optional<AnnouncedCapture> announced{models.rig.gpu.captures()};
  std::optional<Lease<small::Fake>> lease;
  SECTION("the model is idle") {}
  SECTION("the model is being drained") {
    lease = std::async(std::launch::async, [&] { return models.residency.acquire("b"); }).get();
  }
  WaitingThread waking{[&] { models.use("a"); }};
  REQUIRE(models.has_waiters("a"));
  if (lease) CHECK(models.is_drained("b"));
  CHECK(models.is_intact("b"));
  lease.reset();
  CHECK_REFUSED(models.use("a"), Cause::invalid_state, "capturing");
  CHECK_REFUSED(models.residency.sleep("b"), Cause::invalid_state, "capturing");
  CHECK_OUT_OF(models.arena.allocate(models.rig.page, "other"), Resource::quota);
  CHECK(models.resident_pages("b") == 2);
  announced.reset();
  waking.join();
  CHECK(models.is_intact("a"));
  CHECK(models.small_rig.reports.messages().empty());
}

TEST_CASE("a capturing thread can wake a model that fits") {
  SmallModels models{4};
  models.add_asleep("a", 2);
  const AnnouncedCapture announced{models.rig.gpu.captures()};
  CHECK(models.is_intact("a"));
}

TEST_CASE("an eviction for an allocation or for idleness comes after the capture") {
  SmallModels models{2};
  models.add("a", 2);
  std::optional<AnnouncedCapture> announced{models.rig.gpu.captures()};
  WaitingThread other{[&] { static_cast<void>(models.arena.allocate(2 * models.rig.page, "b")); }};
  models.residency.configure("a", {.idle_timeout = Seconds{0}});
  CHECK(models.is_intact("a"));
  CHECK(models.residency.stats("a").evictions == 0);
  announced.reset();
  other.join();
  CHECK(models.residency.stats("a").evictions == 1);
}

TEST_CASE("a residency can be destroyed by the thread whose capture its eviction waits for") {
  SmallModels models{2};
  models.add("a", 2);
  models.add("b", 2);
  const CaptureGate gate = models.rig.gpu.captures();
  std::optional<AnnouncedCapture> announced{gate};
  models.residency.prefetch("a");
  {
    const Residency<small::Fake> destroyed{std::move(models.residency)};
  }
  announced.reset();
  const AnnouncedCapture next{gate};
  CHECK(models.resident_pages("b") == 2);
}

TEST_CASE("a forked child does not wait for its parent's capture") {
  const DeviceOptions options;
  std::optional<AnnouncedCapture> announced{options.captures};
  CHECK(run_forked([&] {
          Device<Host>{0, options}.synchronize();
          announced.reset();
          return 0;
        }) == 0);
}

TEST_CASE("a backend with no deep sleep says so") {
  CHECK_REFUSED(DeepSleep<Host>::begin(), Cause::unavailable, "host backend has no deep sleep");
  DeepSleep<Host>::end();
  CHECK_FALSE(DeepSleep<Host>::is_asleep());
  CHECK(DeepSleep<Host>::needed_bytes(0) == 0);
}

}  // namespace
}  // namespace vmm::test
