// Backups that move to another tier, give way to others, or are not made at all.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "unit/arena_small.hpp"
#include "vmm/detail/backup/storage_planner.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a paused tag's backup moves to disk and back") {
  SmallRig rig;
  rig.arena.configure("w", {.pack = GENERATE(false, true), .verify = true});
  const Bytes bytes = weight_bytes(2 * rig.window + 5, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  const std::size_t stored = rig.arena.pause().saved_bytes;
  const std::size_t held = rig.arena.host_bytes();

  CHECK(rig.arena.move_backups("w", Storage::host) == 0);
  CHECK(rig.arena.move_backups("w", Storage::disk) == stored);
  CHECK(rig.arena.host_bytes() + rig.arena.stats().backup_bytes == 0);
  CHECK(rig.arena.stats().disk_bytes == held);
  CHECK(rig.arena.options("w").storage == Storage::host);
  CHECK(same_bytes(rig.backup_of(buffer.data(), buffer.size()), bytes));
  if (GENERATE(false, true)) {
    CHECK(rig.arena.move_backups(Tags::all(), Storage::host) == stored);
    CHECK(rig.arena.stats().disk_bytes == 0);
    CHECK(rig.arena.stats().backup_bytes == held);
  }
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));
}

TEST_CASE("a move that cannot be made leaves every backup where it was") {
  SmallRig rig;
  const Buffer a = rig.filled(rig.page, "a", 1);
  const Buffer b = rig.filled(rig.page, "b", 2);
  rig.arena.pause();
  rig.arena.configure("b", {.directory = "/no/such/directory"});
  const Stats before = rig.arena.stats();
  CHECK_REFUSED(rig.arena.move_backups(Tags::all(), Storage::disk), Cause::system, "/no/such");
  CHECK_REFUSED(rig.arena.move_backups("a", Storage::spill), Cause::invalid_argument, "or disk");
  CHECK(rig.arena.stats() == before);

  rig.arena.move_backups("a", Storage::disk);
  rig.arena.set_max_host_bytes(rig.page);
  CHECK_OUT_OF(rig.arena.move_backups("a", Storage::host), Resource::host, "the cap");
  rig.arena.resume();
  CHECK(holds(rig.gpu, a, 1));
  CHECK(holds(rig.gpu, b, 2));
}

/// Under a cap of three pages, two of which an awake, frozen tag's backup holds.
struct CappedRig : SmallRig {
  CappedRig() : SmallRig{{.max_host_bytes = 3 * small::page}} {
    arena.configure("awake", {.contents = Contents::frozen});
    arena.pause();
    arena.resume();
  }

  const Buffer first = filled(page, "awake", 1);
  const Buffer second = filled(page, "awake", 2);
};

TEST_CASE("an awake tag's backup gives way, as far as a pause needs the room") {
  CappedRig rig;
  const Buffer other = rig.filled(2 * rig.page, "other", 3);
  CHECK_OUT_OF(rig.arena.prepare("other"), Resource::host);
  rig.arena.pause("other");
  CHECK(rig.arena.stats("awake").backup_bytes == rig.page);

  rig.arena.resume("other");
  CHECK(rig.arena.pause("awake").saved_bytes == rig.page);
  rig.arena.resume();
  CHECK(holds(rig.gpu, rig.first, 1));
  CHECK(holds(rig.gpu, rig.second, 2));
  CHECK(holds(rig.gpu, other, 3));
}

TEST_CASE("no backup gives way in vain, or while it is paused or viewed") {
  CappedRig rig;
  Buffer other = rig.filled(4 * rig.page, "other", 3);
  CHECK_OUT_OF(rig.arena.pause("other"), Resource::host, "the cap");
  other = rig.filled(2 * rig.page, "other", 3);
  if (GENERATE(false, true)) {
    rig.arena.pause("awake");
  } else {
    REQUIRE_FALSE(rig.arena.view_retained_backup(rig.first.data(), 1).empty());
  }
  CHECK_OUT_OF(rig.arena.pause("other"), Resource::host, "the cap");
  CHECK(rig.arena.stats("awake").backup_bytes == 2 * rig.page);
}

TEST_CASE("one pause can discard what a tag keeps, or keep what it discards") {
  SmallRig rig;
  rig.arena.configure("w", {.retain = true});
  rig.arena.configure("kv", {.contents = Contents::zero});
  const Buffer weights = rig.filled(rig.page, "w", 1);
  const Buffer kv = rig.filled(rig.page, "kv", 2);
  rig.arena.pause_with(Tags::all(), {.contents = Contents::keep});
  rig.arena.resume();
  CHECK(holds(rig.gpu, kv, 2));

  CHECK(rig.arena.pause_with("w", {.contents = Contents::poison}).saved_bytes == 0);
  CHECK(rig.arena.stats().backup_bytes == 0);
  rig.arena.resume();
  CHECK(is_filled(rig.gpu, weights.data(), rig.page, poison_byte));

  upload(rig.gpu, weights, 3);
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, weights, 3));
  CHECK(is_filled(rig.gpu, kv.data(), rig.page, std::byte{0}));
}

TEST_CASE("one pause can neither freeze a tag nor discard a frozen one") {
  SmallRig rig;
  rig.arena.configure("w", {.contents = Contents::frozen});
  const Buffer weights = rig.filled(rig.page, "w", 1);
  CHECK_REFUSED(rig.arena.pause_with("w", {.contents = Contents::discard}), Cause::invalid_state,
                "\"w\" is frozen");
  CHECK_REFUSED(rig.arena.pause_with("w", {.contents = Contents::frozen}), Cause::invalid_argument);
  CHECK(holds(rig.gpu, weights, 1));
}

TEST_CASE("a resume reads no block that a failed second pause left unwritten") {
  SmallRig rig;
  rig.arena.configure("w", {.storage = Storage::disk});
  GrowableBuffer buffer = rig.arena.allocate_growable(2 * rig.page, "w");
  buffer.resize(buffer.capacity());
  const auto all_of_it = [&] { return std::vector<ByteRange>{{buffer.data(), buffer.size()}}; };
  rig.arena.release_with("w", rig.page, {.find_unused = all_of_it});
  rig.faults.fail_all(Call::copy);
  CHECK_REFUSED(rig.arena.pause(), Cause::driver, "injected");
  rig.faults.heal();
  CHECK(rig.arena.resume().restored_bytes == rig.page);
}

TEST_CASE("a tier that leaves a required request unanswered fails the call") {
  struct SilentTier final : detail::Tier {
    [[nodiscard]] bool accepts(const TagOptions& /*options*/) const noexcept override {
      return true;
    }
    void allocate(std::span<detail::ExtentRequest* const> /*requests*/) override {}
  };
  const SmallRig rig;
  detail::BackupUsage usage;
  detail::Backup backup{
      std::make_shared<detail::BackupContext>(erase_backend(rig.gpu), ArenaOptions{}, Kernels{}),
      usage};
  backup.plan({{0, 100}});
  detail::BackupBlock& block = *backup.block_at(0);
  block.lay_out(detail::CodecId::plain);
  const TagOptions options;
  detail::StoragePlanner planner;
  planner.add(backup, block, block.new_extent_size(), options);
  detail::Tiers tiers;
  tiers.push_back(std::make_unique<SilentTier>());
  CHECK_REFUSED(planner.allocate(tiers), Cause::invalid_state, "unanswered");
}

}  // namespace
}  // namespace vmm::test
