// A later pause starts the packed blocks that still fit their pinned memory while it scans the
// rest.

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <vector>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

/// Nine buffers in the tag "w", whose packed backups are retained.
struct RetainedWeights {
  static constexpr std::size_t count = 9;
  static constexpr std::size_t size = small::page;

  explicit RetainedWeights(Rig<small::Fake>& of) : rig(of) {
    rig.arena.configure("w", {.retain = true, .detect_changes = true, .pack = true});
    for (std::size_t i = 0; i < count; ++i) {
      contents.push_back(weight_bytes(size, i));
      buffers.push_back(rig.filled(contents.back(), "w"));
    }
    rig.arena.pause("w");
    rig.arena.resume("w");
  }

  /// Every third buffer stays as it is. Of the others, two no longer fit their backups.
  void change() {
    for (std::size_t i = 0; i < count; ++i) {
      if (i % 3 == 2) continue;
      contents[i] = i == 0 || i == 7 ? pattern(size, i) : weight_bytes(size, count + i);
      rig.gpu.copy(buffers[i].data(), contents[i].data(), size);
    }
  }

  void check() const {
    for (std::size_t i = 0; i < count; ++i) CHECK(rig.has(buffers[i], contents[i]));
  }

  Rig<small::Fake>& rig;
  std::vector<Bytes> contents;
  std::vector<Buffer> buffers;
};

TEST_CASE("a block that has outgrown its memory holds up neither the others nor its own pinning") {
  SmallRig rig;
  RetainedWeights weights{rig};
  weights.change();

  const std::size_t records = rig.faults.calls(Call::record);
  const std::size_t unpins = rig.faults.calls(Call::unregister_host);
  std::vector<std::size_t> started_before_pin;
  rig.faults.before(Call::register_host, [&] {
    started_before_pin.push_back(rig.faults.calls(Call::record) - records);
    CHECK(rig.faults.calls(Call::unregister_host) == unpins);
  });
  rig.arena.pause();
  rig.faults.before(Call::register_host, nullptr);
  CHECK(started_before_pin == std::vector<std::size_t>{4, 5});
  CHECK(comes_true([&] { return rig.faults.calls(Call::unregister_host) == unpins + 2; }));
  rig.arena.resume();
  weights.check();
}

TEST_CASE("under a cap, outgrown memory is given back before the new memory is taken") {
  SmallRig rig{{.max_host_bytes = 1_GiB}};
  RetainedWeights weights{rig};
  weights.change();
  const std::size_t unpins = rig.faults.calls(Call::unregister_host);
  std::vector<std::size_t> unpinned_before_pin;
  rig.faults.before(Call::register_host, [&] {
    unpinned_before_pin.push_back(rig.faults.calls(Call::unregister_host) - unpins);
  });
  rig.arena.pause();
  rig.faults.before(Call::register_host, nullptr);
  CHECK(unpinned_before_pin == std::vector<std::size_t>{2, 2});
  rig.arena.resume();
  weights.check();
}

TEST_CASE("a swap saves outgrown blocks in their order, and releases none before it is saved") {
  SmallRig rig{{.quota = Quota{RetainedWeights::count * RetainedWeights::size}}};
  std::vector<Buffer> in(RetainedWeights::count);
  for (Buffer& each : in) each = rig.filled(RetainedWeights::size, "in", 1);
  rig.arena.pause();
  RetainedWeights weights{rig};
  weights.change();

  rig.arena.swap("w", "in");
  for (const Buffer& each : in) CHECK(holds(rig.gpu, each, 1));
  rig.arena.swap("in", "w");
  weights.check();
}

TEST_CASE("a pause that starts copies early loses nothing whichever call fails", "[slow]") {
  sweep({small_machine}, [&](Trial& trial) {
    Rig<small::Fake> rig{{.threads = 1}};
    RetainedWeights weights{rig};
    weights.change();
    trial.attempt([&] { rig.arena.pause(); });
    rig.arena.pause();
    rig.arena.resume();
    weights.check();
  });
}

}  // namespace
}  // namespace vmm::test
