#include <malloc.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

// If any of these calls took time for each pair of tags, this would not end.
TEST_CASE("an arena works with a hundred thousand tags", "[slow]") {
  constexpr std::size_t count = 100'000;
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "used", 1);
  std::vector<std::string> names(count);

  const std::size_t heap_before = ::mallinfo2().uordblks;
  std::size_t lookups_right = 0;
  for (std::size_t i = 0; i < count; ++i) {
    names[i] = std::to_string(i);
    static_cast<void>(rig.arena.allocate(0, names[i]));
    if (rig.arena.is_writable(buffer.data()) && !rig.arena.find(&i)) ++lookups_right;
  }
  CHECK(lookups_right == count);
  CHECK(::mallinfo2().uordblks <= heap_before + count * 2_KiB);

  CHECK(rig.arena.pause().released_bytes == rig.page);
  CHECK(rig.arena.swap(names, "used").restored_bytes == rig.page);
  names.insert(names.end(), 2, "used");
  CHECK(rig.arena.stats(names).live_buffers == 1);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("tags that come and go leave nothing behind") {
  SmallRig rig;
  const auto come_and_go = [&](std::size_t number) {
    const std::string name = "request " + std::to_string(number);
    rig.arena.configure(name, {.retain = true});
    rig.arena.set_limit(name, rig.page);
    rig.arena.remove_tag(name);
  };
  come_and_go(0);
  const std::string before = rig.arena.to_json();
  const std::size_t heap_before = ::mallinfo2().uordblks;
  for (std::size_t i = 1; i < 10'000; ++i) come_and_go(i);
  CHECK(::mallinfo2().uordblks <= heap_before + 64_KiB);
  CHECK(rig.arena.to_json() == before);
}

TEST_CASE("a removed tag starts afresh") {
  SmallRig rig;
  const Stream stream{rig.gpu};
  rig.arena.configure("t", {.contents = Contents::frozen});
  rig.arena.set_limit("t", rig.page);
  Buffer buffer = rig.filled(rig.page, "t", 1);
  rig.arena.pause();
  CHECK_REFUSED(rig.arena.remove_tag("t"), Cause::invalid_state, "\"t\" has live buffers");
  CHECK(rig.has_saved(buffer, 1));

  buffer.reset();
  rig.arena.remove_tag("t");
  rig.arena.remove_tag("unknown");
  CHECK_FALSE(rig.arena.is_paused("t"));
  CHECK_FALSE(rig.arena.is_frozen("t"));
  CHECK(rig.arena.options("t").contents == Contents::keep);
  buffer = rig.filled(2 * rig.page, "t", 2);
  CHECK(rig.faults.access(buffer.data()) == Access::read_write);

  rig.arena.deallocate_async(std::move(buffer), stream);
  REQUIRE(rig.arena.stats().cached_bytes != 0);
  rig.arena.remove_tag("t");
  CHECK(rig.arena.stats() == Stats{});
  CHECK(rig.faults.live(Object::reservation) == 0);
}

TEST_CASE("an allocator removes its own tags, but not those that an arena has state for") {
  SmallRig rig;
  VmmAllocator<small::Fake>& allocator = rig.arena;
  allocator.set_limit("plain", 0);
  allocator.remove_tag("plain");
  CHECK(allocator.allocate(1, "plain"));

  rig.arena.configure("kept", {.retain = true});
  CHECK_REFUSED(allocator.remove_tag("kept"), Cause::invalid_state, "PausableArena");
  CHECK(rig.arena.options("kept").retain);
}

TEST_CASE("a tag can be removed while other threads use its name") {
  SmallRig rig;
  std::atomic<std::size_t> wrong_buffers{0};
  std::atomic<int> running{2};
  const auto unless_refused = [](const auto& call) {
    try {
      call();
    } catch (const Error& error) {
      if (error.cause() != Cause::invalid_state) throw;
    }
  };
  {
    const std::jthread user{[&] {
      for (std::uint64_t seed = 0; seed < 200; ++seed) {
        const Buffer buffer = rig.filled(100, "t", seed);
        rig.arena.mark(buffer.data(), 100, Mark::keep);
        rig.arena.pause("t");
        rig.arena.resume("t");
        if (!holds(rig.gpu, buffer, seed)) ++wrong_buffers;
      }
      --running;
    }};
    const std::jthread configurer{[&] {
      for (int i = 0; i < 500; ++i) {
        rig.arena.configure("t", {.retain = i % 2 == 0});
        rig.arena.release_held();
        static_cast<void>(rig.arena.is_paused("t"));
      }
      --running;
    }};
    while (running != 0) unless_refused([&] { rig.arena.remove_tag("t"); });
  }
  CHECK(wrong_buffers == 0);
  rig.arena.remove_tag("t");
  CHECK(rig.arena.stats() == Stats{});
}

}  // namespace
}  // namespace vmm::test
