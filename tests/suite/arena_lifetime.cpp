// Threads, destruction, exit, fork and faults.

#include <algorithm>
#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <functional>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "suite/arena_rig.hpp"
#include "support/child.hpp"

namespace vmm::test {
namespace {

/// Stops a transfer in its progress callback, until it is told to go on.
struct Halt {
  std::atomic<bool> armed{false};
  std::atomic<bool> reached{false};

  [[nodiscard]] ArenaOptions options() {
    return {.on_progress = [this](std::size_t, std::size_t) {
      if (!armed) return;
      reached = true;
      comes_true([&] { return !armed; });
    }};
  }
};

TEST_CASE("an arena and its buffer and transfer can go in any order on any thread") {
  const Reports reports;
  const Quota quota;
  std::array<std::size_t, 3> order{0, 1, 2};
  do {
    std::optional arena = PausableArena{open_device(reports.options()), {.quota = quota}};
    Buffer buffer = arena->allocate(1000);
    arena->pause();
    std::optional transfer = arena->resume_async();
    const std::array<std::function<void()>, 3> destroy{
        [&] { arena.reset(); }, [&] { buffer.reset(); }, [&] { transfer.reset(); }};
    for (const std::size_t index : order) std::thread{destroy.at(index)}.join();
    CHECK(quota.used() == 0);
  } while (std::ranges::next_permutation(order).found);
  CHECK(reports.messages().empty());
}

TEST_CASE("a pause in progress holds up neither stats nor other tags nor frees") {
  Halt halt;
  RealRig rig{halt.options()};
  const Buffer kept = rig.filled(rig.page, "slow", 1);
  Buffer freed = rig.filled(rig.page, "slow", 2);
  rig.arena.configure("other", {.contents = Contents::zero});
  halt.armed = true;
  const Transfer transfer = rig.arena.pause_async("slow");
  REQUIRE(comes_true([&] { return halt.reached.load(); }));

  auto latecomer = std::async(std::launch::async, [&] { return rig.arena.allocate(1, "slow"); });
  const Buffer other = rig.filled(1000, "other", 3);
  rig.arena.pause("other");
  freed.reset();
  CHECK(rig.arena.stats("slow").live_buffers == 1);
  CHECK_FALSE(transfer.is_done());
  halt.armed = false;

  transfer.wait();
  CHECK_REFUSED(latecomer.get(), Cause::invalid_state, "\"slow\" is paused");
  CHECK(rig.arena.stats("slow").backup_bytes == rig.page);
  CHECK(rig.arena.resume("slow").restored_bytes == rig.page);
  CHECK(holds(rig.gpu, kept, 1));
}

TEST_CASE("threads can pause and resume one tag while others allocate and read stats") {
  RealRig rig;
  const Buffer weights = rig.filled(100_KiB, "weights", 1);
  std::atomic<bool> stop{false};
  const auto sleeper = [&] {
    for (int cycle = 0; cycle < 15; ++cycle) {
      rig.arena.pause("weights");
      rig.arena.resume_async("weights").wait();
    }
  };
  const auto neighbour = [&](std::uint64_t seed) {
    bool sound = true;
    do {
      const Buffer own = rig.filled(5000, "other", ++seed);
      try {
        const Buffer intruder = rig.arena.allocate(100, "weights");
      } catch (const Error& error) {
        sound = sound && error.cause() == Cause::invalid_state;
      }
      sound =
          sound && rig.arena.stats("weights").live_bytes >= 100_KiB && holds(rig.gpu, own, seed);
    } while (!stop);
    return sound;
  };
  std::array neighbours{std::async(std::launch::async, neighbour, 1'000'000),
                        std::async(std::launch::async, neighbour, 2'000'000)};
  std::array sleepers{std::async(std::launch::async, sleeper),
                      std::async(std::launch::async, sleeper)};
  for (auto& thread : sleepers) CHECK_NOTHROW(thread.get());
  stop = true;
  for (auto& thread : neighbours) CHECK(thread.get());
  CHECK(holds(rig.gpu, weights, 1));
  CHECK(rig.arena.stats().live_buffers == 1);
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("a stream that a transfer holds back sees each buffer whole") {
  RealRig rig;
  rig.arena.configure("w", {.contents = GENERATE(Contents::keep, Contents::frozen)});
  std::vector<Buffer> layers(4);
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i] = rig.filled(rig.page, "w", i);
  const Stream stream{rig.gpu};
  const Checker checker;
  rig.arena.pause_async().wait();

  const Transfer transfer = rig.arena.resume_async("w", {layers[3].data(), layers[2].data()});
  for (std::size_t i = layers.size(); i-- > 0;) {
    transfer.block(stream, layers[i]);
    checker.check(stream, layers[i].data(), rig.page, i);
  }
  CHECK(transfer.wait().loaded_bytes == 4 * rig.page);
  stream.synchronize();
  CHECK(checker.finished() == 4);
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("a child forked during a transfer is refused and cannot harm it") {
  Halt halt;
  std::optional<RealRig> rig{halt.options()};
  rig->arena.configure("a", {.storage = GENERATE(Storage::host, Storage::disk)});
  Buffer buffer = rig->filled(1000, "a", 1);
  halt.armed = true;
  std::optional transfer = rig->arena.pause_async();
  REQUIRE(comes_true([&] { return halt.reached.load(); }));

  CHECK(run_forked([&] {
          int refusals = 0;
          const std::array<std::function<void()>, 4> calls{
              [&] { transfer->wait(); }, [&] { rig->arena.resume(); },
              [&] { rig->arena.drop_backups(); },
              [&] { static_cast<void>(rig->backup_of(buffer.data(), 1)); }};
          for (const auto& call : calls) {
            try {
              call();
            } catch (const Error& error) {
              refusals += error.cause() == Cause::invalid_state ? 1 : 0;
            }
          }
          transfer.reset();
          buffer.reset();
          rig.reset();
          return refusals;
        }) == 4);
  halt.armed = false;
  transfer->wait();
  rig->arena.resume();
  CHECK(holds(rig->gpu, buffer, 1));
}

struct ArenaAtExit {
  std::optional<PausableArena<DefaultBackend>> arena;
  std::vector<Buffer> buffers;
  std::optional<Transfer<DefaultBackend>> transfer;

  /// Leaves one tag paused, and two in the middle of a swap that lasts until `until` holds.
  void fill(bool (*until)()) {
    const auto swapping = std::make_shared<std::atomic<int>>(0);
    arena.emplace(open_device(), ArenaOptions{.on_progress = [=](std::size_t, std::size_t) {
                    if (*swapping == 0) return;
                    *swapping = 2;
                    comes_true(until);
                  }});
    for (const char* tag : {"asleep", "in", "in", "out", "out"}) {
      buffers.push_back(arena->allocate(2_MiB, tag));
    }
    arena->pause({"asleep", "in"});
    *swapping = 1;
    transfer = arena->swap_async("out", "in");
    REQUIRE(comes_true([&] { return *swapping == 2; }));
  }
};

TEST_CASE("child: exit with paused tags and transfers in flight", "[.child]") {
  parent_socket();
  static ArenaAtExit older_than_the_driver;
  older_than_the_driver.fill(detail::Process::exiting);
  static auto* const never_destroyed = new ArenaAtExit;
  never_destroyed->fill(detail::Process::exiting);
  static ArenaAtExit younger_than_the_driver;
  younger_than_the_driver.fill([] { return true; });
}

TEST_CASE("paused tags and transfers in flight let the process exit cleanly and silently") {
  require_device();
  // A transfer that is never destroyed never joins its thread.
  Child child{"child: exit with paused tags and transfers in flight",
              {"TSAN_OPTIONS=report_thread_leaks=0"}};
  CHECK_BLANK(child.finish());
  CHECK_BLANK(child.output());
}

TEST_CASE("child: use an arena after a kernel fault", "[.child]") {
  parent_socket();
  RealRig rig;
  rig.arena.configure("packed", {.pack = true});
  rig.arena.configure("disk", {.storage = Storage::disk});
  const Bytes weights = weight_bytes(100_KiB, 1);
  const Buffer packed = rig.filled(weights, "packed");
  const Buffer plain = rig.filled(1000, "plain", 2);
  const Buffer disk = rig.filled(1000, "disk", 3);
  rig.arena.pause();
  Buffer awake = rig.arena.allocate(1000, "awake");
  const Stream stream{rig.gpu};
  fault(stream);
  CHECK_THROWS_AS(stream.synchronize(), Error);

  CHECK_THROWS_AS(rig.arena.pause(), Error);
  CHECK_THROWS_AS(rig.arena.pause_async().wait(), Error);
  CHECK_THROWS_AS(rig.arena.swap("awake", "plain"), Error);
  CHECK_THROWS_AS(rig.arena.freeze("awake"), Error);
  if (device_is_cuda) {  // Elsewhere a fault may ruin one stream only.
    CHECK_THROWS_AS(rig.arena.resume(), Error);
    CHECK_THROWS_AS(rig.arena.resume_async("plain").block(stream, plain), Error);
  }
  CHECK_THROWS_AS(rig.arena.deallocate(awake.release()), Error);
  CHECK(rig.arena.stats().live_buffers == 4);
  CHECK(same_bytes(rig.backup_of(packed.data(), packed.size()), weights));
  CHECK(rig.has_saved(plain, 2));
  CHECK(rig.has_saved(disk, 3));
}

TEST_CASE("after a kernel fault calls fail without hanging and backups can be read") {
  require_device();
  CHECK_BLANK(Child{"child: use an arena after a kernel fault"}.finish());
}

}  // namespace
}  // namespace vmm::test
