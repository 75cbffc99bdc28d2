// Hooks, progress and tracing.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

TEST_CASE("hooks run while the memory is there and see the generation change") {
  SmallRig rig;
  const Buffer buffer = rig.filled(1000, "a", 1);
  std::vector<std::uint64_t> generations;
  rig.arena.configure("a", {.before_unmap =
                                [&] {
                                  generations.push_back(rig.arena.generation("a"));
                                  upload(rig.gpu, buffer, 2);
                                },
                            .after_remap =
                                [&] {
                                  generations.push_back(rig.arena.generation("a"));
                                  CHECK(holds(rig.gpu, buffer, 2));
                                  CHECK(rig.arena.allocate(1, "a"));
                                }});
  for (int cycle = 0; cycle < 2; ++cycle) {
    rig.arena.pause();
    rig.arena.pause();
    rig.arena.resume();
    rig.arena.resume();
  }
  CHECK(generations == std::vector<std::uint64_t>{0, 1, 1, 2});
}

TEST_CASE("a hook that throws fails the pause and those already told hear that it is off") {
  SmallRig rig;
  std::string log;
  const Buffer a = rig.filled(1000, "a", 1);
  const Buffer b = rig.filled(1000, "b", 2);
  rig.arena.configure("a", {.before_unmap = [&] { log += "-a"; },  //
                            .after_remap = [&] { log += "+a"; }});
  rig.arena.configure("b", {.before_unmap = [] { throw Cancelled{}; },  //
                            .after_remap = [&] { log += "+b"; }});
  CHECK_THROWS_AS(rig.arena.pause({"a", "b"}), Cancelled);
  CHECK(log == "-a+a");
  CHECK(rig.arena.generation("a") == 0);
  CHECK(holds(rig.gpu, a, 1));
}

TEST_CASE("a hook that throws after a resume stops neither the resume nor other hooks") {
  SmallRig rig;
  bool told = false;
  const Buffer a = rig.filled(1000, "a", 1);
  const Buffer b = rig.filled(1000, "b", 2);
  rig.arena.configure("a", {.after_remap = [] { throw Cancelled{}; }});
  rig.arena.configure("b", {.after_remap = [&] { told = true; }});
  rig.arena.pause();
  CHECK_THROWS_AS(rig.arena.resume(), Cancelled);
  CHECK(told);
  CHECK_FALSE(rig.arena.is_paused("a"));
  CHECK(holds(rig.gpu, a, 1));
}

TEST_CASE("a callback can use other tags and is refused where it would wait for itself") {
  std::function<void()> callback;
  SmallRig rig{{.on_progress = [&](std::size_t, std::size_t) { callback(); }}};
  const Buffer buffer = rig.filled(1000, "a", 1);
  int runs = 0;
  callback = [&] {
    ++runs;
    CHECK(rig.arena.stats("a").live_buffers == 1);
    CHECK(rig.arena.allocate(1, "other"));
    CHECK_REFUSED(rig.arena.allocate(1, "a"), Cause::invalid_state, "is busy");
    CHECK_REFUSED(rig.arena.resume("a"), Cause::invalid_state, "is busy");
  };
  rig.arena.pause("a");
  CHECK(runs == 1);

  std::promise<const Transfer<small::Fake>*> own;
  callback = [&] { own.get_future().get()->wait(); };
  const Transfer transfer = rig.arena.resume_async("a");
  own.set_value(&transfer);
  CHECK_REFUSED(transfer.wait(), Cause::invalid_state, "cannot wait for the transfer");
}

TEST_CASE("progress rises to the bytes that a call copies") {
  std::vector<std::pair<std::size_t, std::size_t>> seen;
  SmallRig rig{{.on_progress = [&](std::size_t done, std::size_t total) {
    seen.emplace_back(done, total);
  }}};
  const auto check_steps = [&](std::size_t count, std::size_t total) {
    REQUIRE(seen.size() == count);
    CHECK(std::ranges::is_sorted(seen));
    CHECK(seen.front().second == total);
    CHECK(seen.back() == std::pair{total, total});
    seen.clear();
  };
  const Buffer a = rig.arena.allocate(2 * rig.window + 5, "a");
  const Buffer b = rig.arena.allocate(rig.page, "b");
  rig.arena.pause("a");
  check_steps(3, a.size());
  rig.arena.swap("b", "a");
  check_steps(4, a.size() + b.size());
  rig.arena.resume();
  check_steps(1, b.size());
}

TEST_CASE("a progress callback that throws cancels a pause or a resume at any step") {
  int steps_left = -1;
  SmallRig rig{{.on_progress = [&](std::size_t, std::size_t) {
    if (steps_left-- == 0) throw Cancelled{};
  }}};
  const Buffer buffer = rig.filled(2 * rig.window + 5, "a", 1);
  for (int step = 0; step < 3; ++step) {
    const Stats awake = rig.arena.stats();
    steps_left = step;
    CHECK_THROWS_AS(rig.arena.pause(), Cancelled);
    CHECK(rig.arena.stats() == awake);
    rig.arena.pause();

    const Stats asleep = rig.arena.stats();
    steps_left = step;
    CHECK_THROWS_AS(rig.arena.resume(), Cancelled);
    CHECK(rig.arena.stats() == asleep);
    rig.arena.resume();
    CHECK(holds(rig.gpu, buffer, 1));
  }
}

TEST_CASE("a tracer sees nested phases and the report times them") {
  static std::vector<std::string> open;
  static std::vector<std::string> paths;
  paths.clear();
  SmallRig rig{{.tracer = {.begin =
                               [](const char* name) {
                                 open.push_back((open.empty() ? "" : open.back() + '/') + name);
                                 paths.push_back(open.back());
                               },
                           .end = [] { open.pop_back(); }}}};
  const Buffer buffer = rig.arena.allocate(rig.page, "a");
  rig.faults.fail_nth(Call::copy, 1);
  CHECK_THROWS_AS(rig.arena.pause("a"), Error);
  CHECK(open.empty());

  const Report report = rig.arena.pause("a");
  double phases = 0;
  for (const auto& [name, seconds] : {std::pair{"wait", report.wait_seconds},
                                      {"scan", report.scan_seconds},
                                      {"pin", report.pin_seconds},
                                      {"copy", report.copy_seconds},
                                      {"map", report.map_seconds}}) {
    CHECK(std::count(paths.begin(), paths.end(), std::string{"pause tag \"a\"/vmm "} + name) != 0);
    CHECK(seconds > 0);
    phases += seconds;
  }
  CHECK(phases <= report.total_seconds);
  CHECK(open.empty());
}

}  // namespace
}  // namespace vmm::test
