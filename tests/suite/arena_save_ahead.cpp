// Saving while the device works.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "suite/arena_rig.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a pause after saving ahead copies only what has changed since") {
  RealRig rig;
  const bool packs = GENERATE(false, true);
  rig.arena.configure("w", {.pack = packs, .verify = packs});
  Bytes bytes = weight_bytes(2 * rig.page + 5, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  const auto change = [&](std::size_t offset) {
    bytes[offset] ^= std::byte{1};
    rig.gpu.copy(byte_at(buffer.data(), offset), &bytes[offset], 1);
  };

  CHECK(rig.arena.save_ahead("w").saved_bytes == bytes.size());
  CHECK_FALSE(rig.arena.is_paused("w"));
  CHECK(rig.arena.view_retained_backup(buffer.data(), 1).empty());
  change(0);
  CHECK(rig.arena.save_ahead("w").saved_bytes == detail::frame_bytes);
  change(rig.page);
  CHECK(rig.arena.pause().saved_bytes == detail::frame_bytes);
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));

  // Nothing of it outlasts that pause.
  rig.arena.drop_backups();
  CHECK((rig.arena.pause().saved_bytes < bytes.size()) == packs);
}

TEST_CASE("saving ahead works for backups on disk, and for frozen tags it packs") {
  RealRig rig;
  rig.arena.configure("disk", {.storage = Storage::disk});
  rig.arena.configure("frozen", {.pack = true});
  const Bytes bytes = weight_bytes(rig.page, 1);
  const Buffer on_disk = rig.filled(bytes, "disk");
  const Buffer frozen = rig.filled(bytes, "frozen");
  rig.arena.freeze("frozen");
  rig.arena.save_ahead();
  CHECK(rig.arena.stats("frozen").backup_bytes < bytes.size());
  CHECK(rig.arena.pause().saved_bytes == 0);
  CHECK(rig.arena.save_ahead().saved_bytes == 0);
  rig.arena.resume();
  CHECK(rig.has(on_disk, bytes));
  CHECK(rig.has(frozen, bytes));
}

TEST_CASE("saving ahead does not wait for the device, and is exact whatever that writes") {
  RealRig rig;
  const Stream stream{rig.gpu};
  prepare_work();
  const Buffer buffer = rig.filled(4 * rig.page, "w", 1);
  rig.arena.prepare();  // On ROCm, pinning can wait for the device.
  rig.arena.save_ahead();
  {
    const Gate gate{stream};
    write_pattern(stream, buffer.data(), buffer.size(), 2);
    rig.arena.save_ahead();
    CHECK(gate.is_closed());
  }
  std::uint64_t seed = 2;
  if (device_is_cuda) {  // Elsewhere the device may be threads of the CPU, which must not race.
    while (seed < 200) write_pattern(stream, buffer.data(), buffer.size(), ++seed);
    rig.arena.save_ahead();
  }
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, seed));
}

// Digests of the device's bytes from before and after the copy would both miss this.
TEST_CASE("saving ahead is exact for bytes that are changed during the copy and changed back") {
  WatchedRig<DefaultBackend> rig;
  const Buffer buffer = rig.filled(rig.page, "w", 1);
  rig.arena.save_ahead();
  upload(rig.gpu, buffer, 2);
  bool is_first_copy = true;
  rig.faults.before(Call::copy, [&] {
    if (std::exchange(is_first_copy, false)) upload(rig.gpu, buffer, 3);
  });
  rig.arena.save_ahead();
  REQUIRE_FALSE(is_first_copy);
  upload(rig.gpu, buffer, 2);
  CHECK(rig.arena.pause().saved_bytes == rig.page);
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 2));
}

}  // namespace
}  // namespace vmm::test
