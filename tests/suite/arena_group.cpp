#include "vmm/arena_group.hpp"

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <future>
#include <vector>

#include "suite/arena_rig.hpp"

namespace vmm::test {
namespace {

/// Arenas with the tags "a" and "b", on as many devices as there are. "b" is paused.
template <Backend B>
struct Ranks {
  explicit Ranks(std::size_t count) {
    require_device();
    for (std::size_t i = 0; i < count; ++i) {
      const Device<B> gpu{static_cast<int>(i) % Device<B>::count()};
      quotas.emplace_back(unlimited);
      PausableArena<B>& arena = arenas.emplace_back(gpu, ArenaOptions{.quota = quotas.back()});
      for (const char* tag : {"a", "b"}) {
        buffers.push_back(arena.allocate(size, tag));
        upload(gpu, buffers.back(), buffers.size());
      }
      arena.pause("b");
    }
  }

  [[nodiscard]] ArenaGroup<B> group() {
    std::vector<PausableArena<B>*> all;
    all.reserve(arenas.size());
    for (PausableArena<B>& arena : arenas) all.push_back(&arena);
    return ArenaGroup<B>{all};
  }

  [[nodiscard]] std::size_t paused(const char* tag) const {
    std::size_t count = 0;
    for (const PausableArena<B>& arena : arenas) count += arena.is_paused(tag) ? 1U : 0U;
    return count;
  }

  void check_contents() {
    for (Quota& quota : quotas) quota.set_limit(unlimited);
    group().resume();
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      CHECK(holds(arenas[i / 2].device(), buffers[i], i + 1));
    }
  }

  static constexpr std::size_t size = 5000;
  std::vector<Quota> quotas;
  std::vector<PausableArena<B>> arenas;
  std::vector<Buffer> buffers;
};

TEST_CASE("a group changes all its arenas at the same time") {
  Ranks<DefaultBackend> ranks{2};
  std::atomic<int> in_hooks = 0;
  std::atomic<int> met = 0;
  for (auto& arena : ranks.arenas) {
    arena.configure("a", {.before_unmap = [&] {
                      ++in_hooks;
                      met += comes_true([&] { return in_hooks >= 2; }) ? 1 : 0;
                    }});
  }
  ArenaGroup<DefaultBackend> group{{&ranks.arenas.front(), &ranks.arenas.back()}};
  const std::vector<Report> reports = group.swap("a", "b");
  CHECK(met == 2);
  REQUIRE(reports.size() == 2);
  for (const Report& report : reports) CHECK(report.loaded_bytes >= ranks.size);
  CHECK(ranks.paused("a") == 2);
  CHECK(ranks.paused("b") == 0);

  ranks.arenas[0].pause();  // So it has nothing left to do.
  CHECK(group.pause()[0].released_bytes == 0);
  CHECK(ranks.paused("b") == 2);
  ranks.check_contents();
}

TEST_CASE("a group changes none of its arenas if one cannot change") {
  Ranks<DefaultBackend> ranks{3};
  const std::size_t culprit = GENERATE(0U, 2U);
  ArenaGroup group = ranks.group();
  const std::string named = "arena " + std::to_string(culprit) + " of the group";

  ranks.quotas[culprit].set_limit(ranks.quotas[culprit].used());
  CHECK_OUT_OF(group.resume("b"), Resource::quota, named.c_str());
  CHECK(ranks.paused("b") == 3);
  for (const auto& arena : ranks.arenas) CHECK(arena.stats("b").resident_bytes == 0);

  ranks.arenas[culprit].set_max_host_bytes(0);
  CHECK_OUT_OF(group.pause("a"), Resource::host, named.c_str());
  CHECK_OUT_OF(group.swap("a", "b"), Resource::host, named.c_str());
  CHECK(ranks.paused("a") == 0);
  CHECK(ranks.paused("b") == 3);
  ranks.check_contents();
}

TEST_CASE("a group confirms once, when no arena can fail any more") {
  Ranks<DefaultBackend> ranks{3};
  ArenaGroup group = ranks.group();
  std::atomic<int> confirmed = 0;
  const PauseOptions counting{.confirm = [&] { ++confirmed; }};

  CHECK_THROWS_AS(group.pause_with("a", {.confirm = [] { throw Cancelled{}; }}), Cancelled);
  CHECK(ranks.paused("a") == 0);

  ranks.arenas[0].pause("a");  // So it is ready at once.
  ranks.arenas[1].set_max_host_bytes(0);
  CHECK_OUT_OF(group.pause_with("a", counting), Resource::host);
  CHECK(confirmed.exchange(0) == 0);

  ranks.arenas[1].set_max_host_bytes(unlimited);
  group.swap_with("a", "b", counting);
  CHECK(confirmed == 1);
  ranks.check_contents();
}

TEST_CASE("groups with common arenas do not wait for each other for ever") {
  Ranks<DefaultBackend> ranks{2};
  const auto cycle = [&](std::size_t first) {
    ArenaGroup<DefaultBackend> group{{&ranks.arenas[first], &ranks.arenas[1 - first]}};
    for (int i = 0; i < 20; ++i) group.swap(i % 2 == 0 ? "a" : "b", i % 2 == 0 ? "b" : "a");
  };
  auto other = std::async(std::launch::async, cycle, 1);
  cycle(0);
  other.get();
  CHECK(ranks.paused("a") == 0);
  CHECK(ranks.paused("b") == 2);
  ranks.check_contents();
}

TEST_CASE("a group refuses a null arena and a repeated one, and may be empty") {
  RealRig rig;
  using Group = ArenaGroup<DefaultBackend>;
  CHECK_REFUSED((Group{{&rig.arena, nullptr}}), Cause::invalid_argument, "is null");
  CHECK_REFUSED((Group{{&rig.arena, &rig.arena}}), Cause::invalid_argument, "twice");
  CHECK(Group{std::vector<PausableArena<DefaultBackend>*>{}}.pause().empty());
}

TEST_CASE("a group's arenas agree after any driver call has failed") {
  require_device();
  if (device_is_cuda) SKIP("two arenas for each driver call take too long on a GPU");
  enum class Change { pause, resume, swap };
  const Change change = GENERATE(Change::pause, Change::resume, Change::swap);
  const Machine machine{.granularity = device_is_host ? 64_KiB : 0, .devices = 2};
  sweep({.machine = machine}, [&](Trial& trial) {
    Ranks<Faulty<DefaultBackend>> ranks{2};
    // So that in a swap only one of them has to make room.
    if (change == Change::swap) ranks.quotas[0].set_limit(ranks.quotas[0].used());
    ArenaGroup group = ranks.group();
    std::atomic<int> confirmed = 0;
    const PauseOptions counting{.confirm = [&] { ++confirmed; }};
    const bool done = trial.attempt([&] {
      if (change == Change::pause) group.pause_with("a", counting);
      if (change == Change::resume) group.resume("b");
      if (change == Change::swap) group.swap_with("a", "b", counting);
    });
    CHECK(confirmed == (done && change != Change::resume ? 1 : 0));
    CHECK(ranks.paused("b") == (done && change != Change::pause ? 0 : 2));
    if (change == Change::swap && !done) {
      CHECK(ranks.paused("a") != 1);
    } else {
      CHECK(ranks.paused("a") == (done && change != Change::resume ? 2 : 0));
    }
    ranks.check_contents();
  });
}

}  // namespace
}  // namespace vmm::test
