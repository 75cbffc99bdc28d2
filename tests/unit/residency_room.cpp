// Room for memory outside the arena, and calls that take several models.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <string>
#include <vector>

#include "unit/residency_small.hpp"
#include "vmm/parse_size.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

TEST_CASE("make_room evicts only the shortfall, from the model that will be missed least") {
  SmallModels models{100};
  models.add("a", 3, {.priority = 1});
  models.add("b", 3);
  models.faults.set_memory(7 * small::page);
  CHECK(models.residency.make_room(0) == 0);
  CHECK(models.residency.make_room(small::page) == 0);
  CHECK(models.residency.make_room(3 * small::page) == 2 * small::page);
  CHECK(models.resident_pages("a") == 3);
  CHECK(models.residency.make_room(5 * small::page) == 2 * small::page);
  CHECK(models.resident_pages("a") == 2);
  CHECK(models.rig.gpu.memory_info().free == 5 * small::page);
  for (const char* name : {"a", "b"}) CHECK(models.is_intact(name));
}

TEST_CASE("make_room evicts nothing unless idle models can make all of the room") {
  SmallModels models{100};
  models.add("leased", 2);
  models.add("pinned", 2, {.pinned = true});
  models.add("idle", 2);
  models.faults.set_memory(6 * small::page);
  const Lease lease = models.residency.acquire("leased");
  CHECK(models.residency.make_room(2 * small::page + 1) == 0);
  CHECK(models.residency.make_room(unlimited) == 0);
  CHECK(models.residency.stats("idle").is_awake);
  CHECK(models.residency.make_room(2 * small::page) == 2 * small::page);
}

TEST_CASE("make_room gives back the cache before any model, and ignores the quota") {
  SmallModels models{5};
  models.add("a", 3);
  const Stream stream{models.rig.gpu};
  models.arena.deallocate_async(models.arena.allocate_async(2 * small::page, stream), stream);
  stream.synchronize();
  models.faults.set_memory(6 * small::page);
  CHECK(models.residency.make_room(small::page) == 0);
  CHECK(models.residency.make_room(3 * small::page) == 2 * small::page);
  CHECK(models.residency.stats("a").is_awake);
}

TEST_CASE("on a full device, only a large packed wake evicts more for its device buffers") {
  const bool is_packed = GENERATE(false, true);
  const bool is_large = GENERATE(false, true);
  CAPTURE(is_packed, is_large);
  const std::size_t size = (is_large ? 128 : 64) * SmallRig::window;
  SmallModels models{unlimited / small::page};
  models.faults.set_memory(size + 2 * small::chunk);
  models.arena.configure("waking", {.contents = Contents::discard, .pack = is_packed});
  const Buffer waking = models.arena.allocate(size, "waking");
  models.arena.pause("waking");
  models.arena.configure("idle", {.contents = Contents::discard});
  std::vector<Buffer> idle(size / SmallRig::window + 8);
  for (Buffer& each : idle) each = models.arena.allocate(SmallRig::window, "idle");
  for (const char* name : {"waking", "idle"}) models.residency.add(name, name);

  models.use("waking");
  CHECK(models.rig.gpu.memory_info().free == (is_packed && is_large ? 4 : 1) * SmallRig::window);
}

TEST_CASE("make_room does nothing in a callback") {
  SmallModels models{100};
  std::vector<std::size_t> released;
  models.add("a", 2);
  models.add("b", 2, {}, {.before_unmap = [&] {
               released.push_back(models.residency.make_room(small::page));
             }});
  models.faults.set_memory(4 * small::page);
  models.arena.pause("b");
  models.use("b");
  models.residency.sleep("b");
  CHECK(released == std::vector<std::size_t>{0, 0});
  CHECK(models.residency.stats("a").is_awake);
}

TEST_CASE("sleep and prefetch take several models, and refuse all if they refuse one") {
  SmallModels models{6};
  for (const char* name : {"a", "b", "c"}) models.add(name, 2);
  {
    const Lease lease = models.residency.acquire("b");
    CHECK_REFUSED(models.residency.sleep({"a", "b"}), Cause::invalid_state, "\"b\" is leased");
  }
  CHECK_REFUSED(models.residency.sleep({"a", "d"}), Cause::invalid_argument, "no model \"d\"");
  models.residency.sleep(std::vector<std::string>{});
  CHECK(models.arena.stats().paused_bytes == 0);

  models.residency.sleep({"a", "b"});
  CHECK(models.resident_pages("a") + models.resident_pages("b") == 0);
  CHECK(models.residency.stats("c").is_awake);
  CHECK_REFUSED(models.residency.prefetch({"a", "d"}), Cause::invalid_argument, "no model \"d\"");
  models.residency.prefetch({"a", "b"});
  CHECK(comes_true([&] { return models.residency.stats("b").is_awake; }));
  CHECK(models.residency.stats("a").is_awake);

  models.residency.sleep({"c", "c", "c"});
  CHECK(models.residency.stats("c").evictions == 1);
  models.residency.sleep(ModelNames::all());
  CHECK(models.arena.stats().resident_bytes == 0);
  for (const char* name : {"a", "b", "c"}) CHECK(models.is_intact(name));
}

// A `std::string_view` would take two literals for the two ends of one string.
template <class R, class Q = Quota, class Text = const char*>
constexpr bool takes_two_names_for_one =
    requires(R r) { r.add({"a", "b"}, "tag"); } || requires(R r) { r.configure({"a", "b"}, {}); } ||
    requires(R r) { r.options({"a", "b"}); } || requires(R r) { r.remove({"a", "b"}); } ||
    requires(R r) { r.acquire({"a", "b"}); } || requires(R r) { r.acquire_streamed({"a", "b"}); } ||
    requires(R r) { r.stats({"a", "b"}); } || requires(R r) { r.sleep({{"a", "b"}}); } ||
    requires { Q::named({"a", "b"}, 1); } || requires(Text text) { parse_size({text, text}); };
static_assert(!takes_two_names_for_one<Residency<small::Fake>>);

}  // namespace
}  // namespace vmm::test
