// Pages that several growable buffers share.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <utility>
#include <vector>

#include "suite/arena_rig.hpp"

namespace vmm::test {
namespace {

/// Views in the tag "kv". All alias one prefix, and each has one page of its own after that.
struct PrefixRig : RealRig {
  explicit PrefixRig(std::size_t count, const TagOptions& options = {}) {
    arena.configure("kv", options);
    for (std::size_t i = 0; i < count; ++i) {
      views.push_back(arena.allocate_growable(prefix + page, "kv"));
      if (i == 0) {
        views[i].commit(0, prefix);
        upload(gpu, views[i].data(), prefix, prefix_seed);
      }
      views[i].alias(0, views[0], 0, prefix);
      views[i].commit(prefix, page);
      upload(gpu, byte_at(views[i].data(), prefix), 1_KiB, i);
    }
  }

  void check_view(std::size_t i) const {
    CHECK(holds(gpu, views[i].data(), prefix, prefix_seed));
    CHECK(holds(gpu, byte_at(views[i].data(), prefix), 1_KiB, i));
  }

  static constexpr std::size_t prefix_seed = 99;
  std::size_t prefix = 2 * page;
  std::vector<GrowableBuffer<DefaultBackend>> views;
};

TEST_CASE("pages that several buffers alias are backed up once") {
  PrefixRig rig{4, {.storage = GENERATE(Storage::host, Storage::disk)}};
  const std::size_t memory = rig.prefix + 4 * rig.page;
  const Report paused = rig.arena.pause();
  CHECK(paused.kept_bytes == memory);
  CHECK(paused.saved_bytes == memory);
  CHECK(rig.arena.stats().backup_bytes + rig.arena.stats().disk_bytes == memory);

  Bytes across = pattern(rig.prefix, rig.prefix_seed);
  const Bytes own = pattern(1_KiB, 3);
  across.insert(across.end(), own.begin(), own.end());
  CHECK(same_bytes(rig.backup_of(rig.views[3].data(), across.size()), across));

  CHECK(rig.arena.resume().loaded_bytes == memory);
  for (std::size_t i = 0; i < 4; ++i) rig.check_view(i);
  upload(rig.gpu, rig.views[1].data(), 1_KiB, 7);
  CHECK(holds(rig.gpu, rig.views[2].data(), 1_KiB, 7));
}

TEST_CASE("the backup of a shared page lasts until its last alias goes") {
  PrefixRig rig{3, {.contents = GENERATE(Contents::keep, Contents::frozen)}};
  rig.arena.pause();
  rig.views[0] = {};
  rig.views[1].decommit(0, rig.prefix);
  CHECK(rig.arena.stats().backup_bytes == rig.prefix + 2 * rig.page);
  for (int cycle = 0; cycle < 2; ++cycle) {
    rig.arena.resume();
    rig.check_view(2);
    rig.arena.pause();
  }
  rig.views[2] = {};
  CHECK(rig.arena.stats().backup_bytes == rig.page);
}

TEST_CASE("a shared page keeps what any of its aliases keeps") {
  PrefixRig rig{2, {.contents = Contents::poison}};
  upload(rig.gpu, rig.views[0].data(), 100, 1);
  upload(rig.gpu, byte_at(rig.views[0].data(), 200), 100, 2);
  rig.arena.mark(rig.views[0].data(), 100, Mark::keep);
  rig.arena.mark(byte_at(rig.views[1].data(), 200), 100, Mark::keep);
  CHECK(rig.arena.pause().kept_bytes == 200);
  rig.arena.resume();
  CHECK(holds(rig.gpu, rig.views[1].data(), 100, 1));
  CHECK(is_filled(rig.gpu, byte_at(rig.views[1].data(), 100), 100, poison_byte));
  CHECK(holds(rig.gpu, byte_at(rig.views[0].data(), 200), 100, 2));
}

TEST_CASE("the cache counts only the pages of a freed view that would go back") {
  PrefixRig rig{3};
  const Stream stream{rig.gpu};
  const auto free_view = [&](std::size_t i) {
    rig.arena.deallocate_async(std::move(rig.views[i]).into_buffer(), stream);
  };
  free_view(0);
  CHECK(rig.arena.stats().cached_bytes == rig.page);
  CHECK(rig.arena.stats().pending_bytes == rig.page);
  stream.synchronize();
  CHECK(rig.arena.trim() == rig.page);

  free_view(1);
  free_view(2);
  CHECK(rig.arena.stats().cached_bytes == rig.prefix + 2 * rig.page);
  stream.synchronize();
  CHECK(rig.arena.trim() == rig.prefix + 2 * rig.page);
  CHECK(rig.arena.stats() == Stats{});
}

}  // namespace
}  // namespace vmm::test
