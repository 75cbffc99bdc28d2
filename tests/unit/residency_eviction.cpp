// Which models give back memory, where their backups go, and what a failure leaves.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <optional>
#include <string>

#include "unit/residency_small.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

TEST_CASE("the model that is evicted is the one that will be missed least") {
  SmallModels models{4};
  models.add_asleep("new", 2);
  const auto victim = [&] {
    models.use("new");
    REQUIRE(models.resident_pages("a") + models.resident_pages("b") == 2);
    return std::string{models.resident_pages("a") == 0 ? "a" : "b"};
  };

  SECTION("the least recently used") {
    models.add("a", 2);
    models.add("b", 2);
    models.use("a");
    CHECK(victim() == "b");
  }
  SECTION("the less often used") {
    models.add("a", 2);
    models.add("b", 2);
    for (int i = 0; i < 3; ++i) {
      models.residency.sleep("a");
      models.use("a");
    }
    for (int i = 0; i < 100; ++i) models.use("b");  // One burst.
    CHECK(victim() == "b");
  }
  SECTION("the cheaper to bring back") {
    models.add("a", 2);
    models.add("b", 2, {}, {.contents = Contents::frozen});
    CHECK(victim() == "b");
  }
  SECTION("the lower priority, whatever it costs") {
    models.add("a", 2, {.priority = 1}, {.contents = Contents::discard});
    models.add("b", 2);
    CHECK(victim() == "b");
  }
  SECTION("never a pinned one") {
    models.add("a", 2, {.pinned = true});
    models.add("b", 2, {.priority = 1});
    CHECK(victim() == "b");
  }
  SECTION("never one that another process has") {
    models.arena.set_properties("a", {.shareable = true});
    models.add("a", 2);
    models.add("b", 2, {.priority = 1});
    const ExportedBuffer exported = models.arena.export_buffer(models.buffers["a"][0].data());
    CHECK(victim() == "b");
  }
  SECTION("not the one whose eviction has just failed") {
    models.add("a", 2, {}, {.before_unmap = [] { throw Cancelled{}; }});
    models.add("b", 2, {.priority = 1});
    CHECK_THROWS_AS(models.residency.sleep("a"), Cancelled);
    CHECK(victim() == "b");
  }
}

TEST_CASE("the cache goes before any model, and the device's own memory counts like a quota") {
  SmallModels models{100};
  models.add_asleep("b", 3);
  models.add("a", 3);
  const Stream stream{models.rig.gpu};
  models.arena.deallocate_async(models.arena.allocate_async(2 * small::page, stream), stream);
  stream.synchronize();
  models.faults.set_memory(6 * small::page);
  CHECK(models.is_intact("b"));
  CHECK(models.resident_pages("a") == 3);

  models.residency.sleep("b");
  models.faults.set_memory(4 * small::page);
  CHECK(models.is_intact("b"));
  CHECK(models.resident_pages("a") <= 1);
  CHECK(models.is_intact("a"));
}

TEST_CASE("a wake whose room is taken from it makes more") {
  SmallModels models{4};
  models.add_asleep("b", 2);
  std::optional<Buffer> intruder;
  models.add("a", 3, {}, {.before_unmap = [&] {
               if (!intruder) intruder = models.arena.allocate(small::page);
             }});
  CHECK(models.is_intact("b"));
  CHECK(models.resident_pages("a") == 1);
  CHECK(models.residency.stats("b").failed_wakes == 0);
  intruder = Buffer{};
  CHECK(models.is_intact("a"));
}

TEST_CASE("a tag's own limit evicts no model") {
  SmallModels models{4};
  models.add("a", 4);
  models.arena.set_limit("scratch", small::page);
  CHECK_OUT_OF(models.arena.allocate(2 * small::page, "scratch"), Resource::quota, "the limit on");
  CHECK(models.residency.stats("a").is_awake);
}

TEST_CASE("under the host cap, the backups of the least wanted models go to disk") {
  SmallModels models{2, {.max_host_bytes = 4 * small::page}};
  models.add("cold", 2);
  models.add("warm", 2, {.priority = 1});
  models.add("b", 2);
  CHECK(models.arena.stats().disk_bytes == 0);
  models.add("a", 2);
  CHECK(models.arena.stats("cold").disk_bytes == 2 * small::page);
  CHECK(models.arena.stats("warm").disk_bytes == 0);
  CHECK(models.arena.stats("b").disk_bytes == 0);

  models.arena.set_max_host_bytes(small::page);  // Less than any model.
  for (const char* name : {"cold", "warm", "a", "b", "cold"}) CHECK(models.is_intact(name));
  CHECK(models.arena.stats().backup_bytes <= small::page);
}

TEST_CASE("a wake that fails at any driver call leaves every model usable", "[slow]") {
  const bool is_frozen = GENERATE(false, true);
  const TagOptions options{.contents = is_frozen ? Contents::frozen : Contents::keep};
  sweep({.machine = small_machine, .second_within = is_frozen ? 0U : 4U}, [&](Trial& trial) {
    Quota quota{unlimited};
    Rig<small::Fake> rig{{.quota = quota}};
    ResidencyRig models{rig, quota, 3};
    models.add_asleep("c", 2, {}, options);
    models.add("a", 1, {}, options);
    models.add("b", 2, {.priority = 1}, options);
    trial.attempt([&] { models.residency.acquire("c").end(); });
    for (const char* name : {"a", "b", "c"}) CHECK(models.is_intact(name));
  });
}

}  // namespace
}  // namespace vmm::test
