// Names that an arena has never seen.

#include <catch2/catch_test_macros.hpp>
#include <string>
#include <vector>

#include "unit/residency_small.hpp"
#include "vmm/arena_group.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a misspelt tag is an error that names it and changes nothing") {
  SmallRig rig;
  auto& arena = rig.arena;
  const Buffer weights = rig.filled(1000, "weights", 1);
  const Buffer kv = rig.filled(1000, "kv", 2);
  arena.pause("kv");
  const Stats before = arena.stats();
  const ErrorIs is_unknown{Cause::invalid_argument,
                           R"(there is no tag "weight"; the tags are "kv", "weights")"};
  const Tags misspelt{"weights", "kv", "weight"};
  CHECK_REFUSED(arena.pause(misspelt), is_unknown);
  CHECK_REFUSED(arena.release(misspelt, 1), is_unknown);
  CHECK_REFUSED(arena.resume(misspelt), is_unknown);
  CHECK_REFUSED(arena.resume_with(misspelt, {}), is_unknown);
  CHECK_REFUSED(arena.swap("weight", "kv"), is_unknown);
  CHECK_REFUSED(arena.swap(Tags::all(), "weight"), is_unknown);
  CHECK_REFUSED(arena.pause_async(misspelt), is_unknown);
  CHECK_REFUSED(arena.resume_async(misspelt), is_unknown);
  CHECK_REFUSED(arena.swap_async("weights", "weight"), is_unknown);
  CHECK_REFUSED(arena.prepare(misspelt), is_unknown);
  CHECK_REFUSED(arena.save_ahead(misspelt), is_unknown);
  CHECK_REFUSED(arena.freeze("weight"), is_unknown);
  CHECK_REFUSED(arena.unfreeze("weight"), is_unknown);
  CHECK_REFUSED(arena.drop_backups(misspelt), is_unknown);
  CHECK_REFUSED(arena.move_backups(misspelt, Storage::disk), is_unknown);
  CHECK_REFUSED(arena.release_held(misspelt), is_unknown);
  CHECK(arena.stats() == before);

  CHECK_FALSE(arena.is_paused("weight"));
  CHECK_FALSE(arena.is_frozen("weight"));
  CHECK(arena.stats("weight") == Stats{});
  CHECK(arena.generation("weight") == 0);
  CHECK(arena.options("weight").contents == Contents::keep);
  CHECK(arena.tags() == std::vector<std::string>{"kv", "weights"});
}

TEST_CASE("a tag is known from its first setting until it is removed") {
  SmallModels models{100};
  CHECK_REFUSED(models.arena.pause("updated"), Cause::invalid_argument, "nor any other");
  models.arena.update("updated", [](TagOptions&) {});
  models.arena.set_limit("limited", 1_GiB);
  models.residency.add("model", "of a model");
  CHECK_NOTHROW(models.arena.pause({"updated", "limited", "of a model"}));
  models.arena.remove_tag("of a model");
  CHECK_REFUSED(models.arena.pause("of a model"), Cause::invalid_argument, "there is no tag");
  CHECK_NOTHROW(models.residency.sleep("model"));
}

TEST_CASE("of many tags the error lists those that are nearest to the unknown one") {
  SmallRig rig;
  for (int i = 100; i < 200; ++i) rig.arena.configure(std::to_string(i), {});
  CHECK_REFUSED(rig.arena.pause("150x"), Cause::invalid_argument,
                R"("147", "148", "149", "150", "151", "152", "153", "154" and 92 more)");
}

TEST_CASE("a group refuses only a tag that none of its arenas knows") {
  SmallRig rig;
  PausableArena other{rig.gpu};
  const Buffer a = rig.filled(1000, "a", 1);
  const Buffer b = other.allocate(1000, "b");
  ArenaGroup<small::Fake> group{{&rig.arena, &other}};
  CHECK_REFUSED(group.pause({"a", "c"}), Cause::invalid_argument, R"("c"; the tags are "a", "b")");
  CHECK_FALSE(rig.arena.is_paused("a"));
  group.pause({"a", "b"});
  CHECK(other.is_paused("b"));
  CHECK_REFUSED(group.resume("c"), Cause::invalid_argument, "there is no tag");
}

}  // namespace
}  // namespace vmm::test
