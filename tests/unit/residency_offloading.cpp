#include <catch2/catch_test_macros.hpp>

#include "unit/residency_small.hpp"

namespace vmm::test::small {
namespace {

TEST_CASE("a model wakes with its offloaded memory still on the host") {
  SmallModels models{4};
  models.add("experts", 4);
  {
    const Lease lease = models.residency.acquire("experts");
    CHECK_REFUSED(models.arena.offload("experts"), Cause::invalid_state, "is leased");
  }
  models.arena.offload("experts", 3 * page);
  models.add("other", 4);
  CHECK(models.resident_pages("experts") == 0);
  CHECK(models.is_intact("experts"));
  CHECK(models.resident_pages("experts") == 1);
  CHECK(models.resident_pages("other") == 3);
}

TEST_CASE("a model that may overflow evicts idle models first") {
  SmallModels models{4};
  models.add("idle", 2);
  models.add("kv", 5, {}, {.overflow = true});
  CHECK(models.resident_pages("idle") == 0);
  CHECK(models.arena.stats("kv").offloaded_bytes == page);
  CHECK(models.is_intact("kv"));
}

TEST_CASE("a model that may overflow waits for no lease, and comes back once it is idle") {
  SmallModels models{4};
  models.add_asleep("kv", 4, {}, {.overflow = true});
  models.add("busy", 3);
  Lease busy = models.residency.acquire("busy");
  Lease kv = models.residency.acquire("kv");
  CHECK(models.resident_pages("kv") == 1);
  CHECK(models.arena.stats("kv").offloaded_bytes == 3 * page);

  busy.end();
  models.residency.sleep("busy");
  models.arena.resume("kv");
  CHECK(models.resident_pages("kv") == 1);  // Work may be running.
  kv.end();
  CHECK(comes_true([&] { return models.arena.stats("kv").offloaded_bytes == 0; }));
  CHECK(models.is_intact("kv"));
}

TEST_CASE("a model that may overflow can wake although it is larger than the room") {
  SmallModels models{4};
  models.add_asleep("kv", 4, {}, {.overflow = true});
  models.quota.set_limit(page);
  CHECK(models.is_intact("kv"));
  CHECK(models.resident_pages("kv") == 1);
}

}  // namespace
}  // namespace vmm::test::small
