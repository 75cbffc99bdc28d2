#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

TEST_CASE("shared pages lose nothing whichever driver call of a swap fails") {
  const Contents contents = GENERATE(Contents::keep, Contents::frozen);
  sweep({small_machine}, [&](Trial& trial) {
    const Quota quota{3 * small::page};  // Too little for both tags.
    Rig<small::Fake> rig{{.quota = quota, .threads = 1}};
    // Two pages, of which the first shows again in the next window.
    const auto make = [&](const char* tag, std::size_t seed) {
      rig.arena.configure(tag, {.contents = contents});
      GrowableBuffer buffer = rig.arena.allocate_growable(2 * SmallRig::window, tag);
      buffer.commit(0, 2 * rig.page);
      buffer.alias(SmallRig::window, buffer, 0, rig.page);
      upload(rig.gpu, buffer.data(), 1_KiB, seed);
      upload(rig.gpu, byte_at(buffer.data(), rig.page), 1_KiB, seed + 1);
      return buffer;
    };
    const auto check = [&](const GrowableBuffer<small::Fake>& buffer, std::size_t seed) {
      CHECK(holds(rig.gpu, buffer.data(), 1_KiB, seed));
      CHECK(holds(rig.gpu, byte_at(buffer.data(), rig.page), 1_KiB, seed + 1));
      CHECK(holds(rig.gpu, byte_at(buffer.data(), SmallRig::window), 1_KiB, seed));
    };
    const GrowableBuffer in = make("in", 1);
    rig.arena.pause();
    const GrowableBuffer out = make("out", 3);

    trial.attempt([&] { rig.arena.swap("out", "in"); });
    quota.set_limit(unlimited);
    rig.arena.resume();
    check(in, 1);
    check(out, 3);
    CHECK(quota.used() == 4 * rig.page);
  });
}

}  // namespace
}  // namespace vmm::test
