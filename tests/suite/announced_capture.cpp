#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <stdexcept>
#include <utility>

#include "suite/arena_rig.hpp"
#include "vmm/capture_gate.hpp"
#include "vmm/region.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

/// An arena, and a graph that writes a pattern.
struct CaptureRig : RealRig {
  explicit CaptureRig(ArenaOptions options = {}) : RealRig(std::move(options)) {}

  /// Calls `meanwhile` in the middle of an announced capture, and checks that the graph works.
  void during_announced_capture(const std::function<void()>& meanwhile) {
    Replay replay;
    {
      const AnnouncedCapture announced{gpu.captures()};
      replay = capture(stream, [&] {
        write_pattern(stream, result.data(), result.size(), ++seed);
        meanwhile();
      });
    }
    replay(stream);
    stream.synchronize();
    CHECK(holds(gpu, result, seed));
    CHECK(reports.messages().empty());
  }

  /// The driver refuses the wait of the destructor.
  void drop_during_unannounced_capture(Buffer buffer) {
    const std::size_t size = buffer.size();
    try {
      static_cast<void>(capture(stream, [&] { buffer.reset(); }));
    } catch (const std::runtime_error&) {
      // A driver may cancel the capture when it refuses the wait.
    }
    REQUIRE(arena.stats().held_bytes == size);
  }

  Stream<DefaultBackend> stream{gpu};
  Buffer result = arena.allocate(4_KiB, "result");
  std::uint64_t seed = 0;
};

TEST_CASE("a free during an announced capture leaves it intact and is finished when it ends") {
  CaptureRig rig;
  Buffer own = rig.arena.allocate(rig.page, "a");
  Buffer foreign = rig.arena.allocate(rig.page, "a");
  Buffer small = rig.arena.allocate(100, "a");
  void* raw = rig.arena.allocate(rig.page, "a").release();
  GrowableBuffer growable = rig.arena.allocate_growable(4 * rig.page, "a");
  growable.resize(rig.page);
  rig.during_announced_capture([&] {
    own.reset();
    small.reset();
    rig.arena.deallocate(raw);
    growable = {};
    std::async(std::launch::async, [&] { foreign.reset(); }).get();
    CHECK(rig.arena.trim() == 0);
    CHECK(rig.arena.stats("a").live_buffers == 0);
    CHECK(rig.arena.stats("a").resident_bytes == 5 * rig.page);
    CHECK_REFUSED(rig.arena.deallocate(raw), Cause::invalid_argument, "freed already");
  });
  CHECK(rig.arena.stats("a") == Stats{});
}

TEST_CASE("an arena and a region can be destroyed during an announced capture") {
  CaptureRig rig;
  std::optional<PausableArena<DefaultBackend>> arena{rig.gpu};
  Buffer buffer = arena->allocate(rig.page);
  std::optional<Region<DefaultBackend>> region{std::in_place, rig.gpu, rig.page};
  region->commit();
  rig.during_announced_capture([&] {
    buffer.reset();
    arena.reset();
    region.reset();
  });
}

TEST_CASE("a capturing thread is refused each call that waits for the device") {
  CaptureRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  const Buffer cold = rig.filled(rig.page, "frozen", 2);
  GrowableBuffer growable = rig.arena.allocate_growable(rig.page, "a");
  growable.resize(rig.page);
  rig.arena.freeze("frozen");
  int hooks = 0;
  rig.arena.configure("a", {.before_unmap = [&] { ++hooks; }});
  rig.during_announced_capture([&] {
    CHECK_REFUSED(rig.arena.pause("a"), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.arena.release("a", 1), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.arena.swap("a", "frozen"), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.arena.pause_async("a"), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.arena.freeze("a"), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.arena.unfreeze("frozen"), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.arena.configure("frozen", {}), Cause::invalid_state, "capture");
    CHECK_REFUSED(growable.resize(0), Cause::invalid_state, "capturing");
    CHECK_REFUSED(rig.gpu.synchronize(), Cause::invalid_state, "capturing");
    CHECK_REFUSED(CaptureExclusion{rig.gpu.captures()}, Cause::invalid_state, "capturing");
  });
  CHECK(hooks == 0);
  CHECK(rig.arena.is_frozen("frozen"));
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("pauses on another thread break none of a series of announced captures") {
  CaptureRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  auto pauses = std::async(std::launch::async, [&] {
    for (int i = 0; i < 20; ++i) {
      rig.arena.pause("a");
      rig.arena.resume("a");
    }
  });
  do {
    rig.during_announced_capture([] {});
  } while (pauses.wait_for(std::chrono::seconds{0}) != std::future_status::ready);
  pauses.get();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a buffer whose wait was refused is freed at the next chance") {
  Quota quota{unlimited};
  CaptureRig rig{ArenaOptions{.quota = quota}};
  Buffer other = rig.arena.allocate(rig.page, "other");
  rig.drop_during_unannounced_capture(rig.arena.allocate(rig.page, "a"));
  SECTION("a free") { other.reset(); }
  SECTION("a trim") { rig.arena.trim(); }
  SECTION("a pause") { rig.arena.pause("other"); }
  SECTION("an allocation that lacks room") {
    quota.set_limit(quota.used());
    CHECK(rig.arena.allocate(rig.page, "other"));
  }
  CHECK(rig.arena.stats("a") == Stats{});
}

}  // namespace
}  // namespace vmm::test
