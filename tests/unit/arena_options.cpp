// Options that change after a tag was saved, and drivers that offer less.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>

#include "unit/arena_small.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"

namespace vmm::test {
namespace {

TEST_CASE("the backup of a frozen or unchanged tag moves when its storage is changed") {
  TagOptions options =
      GENERATE(TagOptions{.contents = Contents::frozen}, TagOptions{.detect_changes = true});
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  for (const Storage storage : {Storage::host, Storage::disk, Storage::host}) {
    options.storage = storage;
    rig.arena.configure("a", options);
    CHECK(rig.arena.pause().saved_bytes == rig.page);
    CHECK(rig.arena.stats().backup_bytes == (storage == Storage::host ? rig.page : 0));
    CHECK(rig.arena.stats().disk_bytes == (storage == Storage::disk ? rig.page : 0));
    rig.arena.resume();
    CHECK(holds(rig.gpu, buffer, 1));
  }
  options.storage = Storage::spill;  // Which allows where it is.
  rig.arena.configure("a", options);
  CHECK(rig.arena.pause().saved_bytes == 0);
}

TEST_CASE("a frozen tag is saved once more when its directory or packing or verifying is changed") {
  SmallRig rig;
  const Bytes bytes = weight_bytes(rig.page, 1);
  const Buffer buffer = rig.filled(bytes, "a");
  TagOptions options{.contents = Contents::frozen, .storage = Storage::disk};
  const auto bytes_saved = [&] {
    rig.arena.configure("a", options);
    const std::size_t saved = rig.arena.pause().saved_bytes;
    rig.arena.resume();
    CHECK(rig.arena.pause().saved_bytes == 0);
    rig.arena.resume();
    CHECK(rig.has(buffer, bytes));
    return saved;
  };
  CHECK(bytes_saved() == rig.page);
  options.directory += "/.";
  CHECK(bytes_saved() == rig.page);
  options.verify = true;
  CHECK(bytes_saved() == rig.page);
  options.pack = true;
  const std::size_t packed = bytes_saved();
  CHECK((0 < packed && packed < rig.page));
}

TEST_CASE("configure refuses a directory that cannot take backups and keeps the old options") {
  const Storage storage = GENERATE(Storage::disk, Storage::spill);
  SmallRig rig;
  rig.arena.configure("a", {.retain = true, .directory = "/not/needed/for/host/storage"});
  for (const char* directory : {"/no/such/directory", "/dev/null", "/proc"}) {
    CHECK_REFUSED(rig.arena.configure("a", {.storage = storage, .directory = directory}),
                  Cause::system, directory);
  }
  CHECK(rig.arena.options("a").retain);
}

TEST_CASE("a driver that cannot register host memory gets a backup in pageable memory") {
  const TagOptions options =
      GENERATE(TagOptions{}, TagOptions{.detect_changes = true, .pack = true},
               TagOptions{.storage = Storage::disk});
  SmallRig rig;
  rig.faults.before(Call::register_host, [] { detail::fail(Cause::unavailable, "unsupported"); });
  rig.arena.configure("a", options);
  const Buffer buffer = rig.arena.allocate(rig.window + rig.page, "a");
  for (std::size_t seed = 1; seed <= 2; ++seed) {
    upload(rig.gpu, buffer, seed);
    CHECK(rig.arena.pause().saved_bytes == buffer.size());
    rig.arena.resume();
    CHECK(holds(rig.gpu, buffer, seed));
  }
  CHECK(rig.faults.live(Object::registration) == 0);

  rig.arena.configure("a", {.verify = true});
  CHECK_REFUSED(rig.arena.pause(), Cause::unavailable, "registered host memory");
  CHECK(holds(rig.gpu, buffer, 2));
}

/// Reports no free memory, as on unified memory that is full of page cache. All its handles of one
/// size are the same memory, so it can hand out any amount.
struct UnderReporting : Host {
  static MemoryInfo memory_info(Context /*unused*/) { return {.free = 0, .total = unlimited}; }
  static Handle create(Context context, std::size_t size, MemoryProperties properties) {
    static const Handle page = Host::create(context, 2_MiB, properties);
    return {page.fd, page.offset, static_cast<off_t>(size)};
  }
  static void release(Context /*unused*/, Handle /*unused*/) {}
};

TEST_CASE("the driver decides whether there is memory when its figure says no") {
  PausableArena arena{Device<UnderReporting>{0}};
  arena.configure("a", {.contents = Contents::discard});
  const Buffer buffer = arena.allocate(2_GiB, "a");
  arena.pause();
  CHECK(arena.resume().restored_bytes == 2_GiB);
}

TEST_CASE("a backup larger than the machine's free memory is refused before any is touched") {
  PausableArena arena{Device<UnderReporting>{0}};
  const Buffer buffer = arena.allocate(detail::available_host_memory() + 4_GiB, "a");
  upload(arena.device(), buffer.data(), 1_KiB, 1);

  CHECK_OUT_OF(arena.pause(), Resource::host, "back up");
  CHECK(arena.host_bytes() == 0);
  CHECK(holds(arena.device(), buffer.data(), 1_KiB, 1));
}

}  // namespace
}  // namespace vmm::test
