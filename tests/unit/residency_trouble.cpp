// One model's trouble stays its own.

#include <algorithm>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <future>
#include <span>
#include <string>

#include "support/temporary_file.hpp"
#include "unit/residency_small.hpp"

namespace vmm::test {
namespace {

const TagOptions cannot_be_evicted{.before_unmap = [] { throw Cancelled{}; }};

TEST_CASE("a model whose eviction always fails is passed over") {
  SmallModels models{6};
  models.add_asleep("new", 4);
  models.add("stuck", 2, {}, cannot_be_evicted);
  models.add("a", 2, {.priority = 1});
  models.add("b", 2, {.priority = 2});
  Buffer scratch;
  SECTION("by a wake") { CHECK(models.is_intact("new")); }
  SECTION("by a streamed wake") { models.residency.acquire_streamed("new").wait(); }
  SECTION("by a prefetch") {
    models.residency.prefetch("new");
    CHECK(comes_true([&] { return models.residency.stats("new").is_awake; }));
  }
  SECTION("by an allocation") { scratch = models.arena.allocate(4 * small::page); }
  SECTION("by make_room") {
    models.faults.set_memory(6 * small::page);
    CHECK(models.residency.make_room(4 * small::page) == 4 * small::page);
  }
  CHECK(models.resident_pages("a") + models.resident_pages("b") == 0);
  CHECK(models.residency.stats("new").failed_wakes == 0);
  CHECK_FALSE(models.rig.reports.messages().empty());
  scratch.reset();
  for (const char* name : {"stuck", "a", "b"}) CHECK(models.is_intact(name));
}

TEST_CASE("a wake waits for a lease if the only idle model cannot be evicted") {
  SmallModels models{4};
  models.add_asleep("new", 2);
  models.add("stuck", 2, {}, cannot_be_evicted);
  models.add("busy", 2);
  Lease lease = models.residency.acquire("busy");
  auto waking = std::async(std::launch::async, [&] { models.use("new"); });
  CHECK(models.is_drained("busy"));
  lease.end();
  waking.get();
  CHECK(models.is_intact("new"));
  CHECK_FALSE(models.rig.reports.messages().empty());
}

TEST_CASE("a wake throws the failure of an eviction that it cannot do without") {
  SmallModels models{4};
  models.add_asleep("new", 2);
  models.add("stuck", 2, {}, cannot_be_evicted);
  models.add("other", 2, {.pinned = GENERATE(false, true)}, cannot_be_evicted);
  CHECK_THROWS_AS(models.use("new"), Cancelled);
  CHECK(models.residency.stats("new").failed_wakes == 1);
  for (const char* name : {"stuck", "other"}) CHECK(models.is_intact(name));
}

TEST_CASE("a model for whose backup there is no room is passed over") {
  SmallModels models{4, {.max_host_bytes = 0}};
  models.add_asleep("new", 2, {}, {.contents = Contents::discard});
  models.add("kept", 2, {}, {.directory = "/no/such/directory"});
  models.add("cache", 2, {.priority = 1}, {.contents = Contents::discard});
  models.use("new");
  CHECK(models.resident_pages("cache") == 0);
  CHECK(models.is_intact("kept"));
  CHECK_FALSE(models.rig.reports.messages().empty());
}

TEST_CASE("a partly evicted model whose source has changed keeps no other from its room") {
  const bool is_callback = GENERATE(false, true);
  const std::string way_out = GENERATE("another model's wake", "sleep", "a discarding pause");
  CAPTURE(is_callback, way_out);
  SmallModels models{8};
  models.add_asleep("big", 8);
  models.add_asleep("small", 3);

  const Bytes bytes = pattern(6 * small::page, 1);
  const TemporaryFile file{bytes};
  std::atomic<bool> has_changed{false};
  FileRange from{.path = file.path(), .immutable = true};
  if (is_callback) {
    from.read = [&](std::uint64_t offset, std::span<std::byte> to) {
      std::copy_n(bytes.data() + offset, to.size(), to.data());
      if (has_changed) to[0] = ~to[0];
    };
  }
  models.residency.add("file", "file");
  Lease lease = models.residency.acquire("file");
  GrowableBuffer weights = models.arena.allocate_growable(bytes.size(), "file");
  for (std::size_t pages = 1; pages <= 6; ++pages) weights.resize(pages * small::page);
  models.arena.load(weights.data(), bytes.size(), from);
  lease.end();
  models.use("small");
  REQUIRE(models.resident_pages("file") == 5);

  has_changed = true;
  file.overwrite(0, pattern(bytes.size(), 2));
  CHECK_REFUSED(models.use("file"), Cause::damaged, "has changed");
  if (way_out == "sleep") models.residency.sleep("file");
  if (way_out == "a discarding pause") {
    models.arena.pause_with("file", {.contents = Contents::discard});
  }
  CHECK(models.is_intact("big"));
  CHECK(models.resident_pages("file") == 0);

  if (way_out == "a discarding pause") return models.use("file");
  CHECK_REFUSED(models.use("file"), Cause::damaged, "has changed");
  CHECK(models.is_intact("small"));
  has_changed = false;
  file.overwrite(0, bytes);
  lease = models.residency.acquire("file");
  CHECK(same_bytes(download(models.rig.gpu, weights.data(), bytes.size()), bytes));
}

}  // namespace
}  // namespace vmm::test
