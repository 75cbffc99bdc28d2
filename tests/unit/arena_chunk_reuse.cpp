// A swap gives the memory of the tags that it pauses to those that it resumes.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <string>
#include <vector>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

/// A buffer for each size, which is given in windows.
struct Layers {
  Layers(Rig<small::Fake>& of, const std::string& tag, const std::vector<std::size_t>& sizes,
         std::size_t first_seed)
      : rig(of), seed(first_seed) {
    for (const std::size_t size : sizes) {
      buffers.push_back(rig.filled(size * SmallRig::window, tag, seed + buffers.size()));
    }
  }

  void check() const {
    for (std::size_t i = 0; i < buffers.size(); ++i) CHECK(holds(rig.gpu, buffers[i], seed + i));
  }

  Rig<small::Fake>& rig;
  std::size_t seed;
  std::vector<Buffer> buffers;
};

/// How many chunks a swap has released to the driver.
std::size_t releases_in_swap(SmallRig& rig, const Tags& out, const Tags& in) {
  const std::size_t before = rig.faults.calls(Call::release);
  rig.arena.swap(out, in);
  return rig.faults.calls(Call::release) - before;
}

TEST_CASE("a swap reuses the chunks whose sizes match, and stays within its limit") {
  const std::string limit = GENERATE("quota", "device", "margin");
  const Contents contents = GENERATE(Contents::keep, Contents::frozen);
  CAPTURE(limit, contents);
  const std::size_t room = 7 * SmallRig::window;
  const Quota quota{limit == "quota" ? room : unlimited};
  SmallRig rig{{.quota = quota}};
  if (limit == "device") rig.faults.set_memory(room);
  if (limit == "margin") {
    rig.faults.set_memory(2 * room);
    rig.arena.set_margin(room);
  }
  for (const char* tag : {"a", "b"}) rig.arena.configure(tag, {.contents = contents});
  const Layers a{rig, "a", {1, 2, 1, 3}, 10};
  rig.arena.pause();
  const Layers b{rig, "b", {1, 2, 2, 2}, 20};

  std::size_t most_in_use = 0;
  rig.faults.before(Call::map, [&] {
    most_in_use = std::max(most_in_use, rig.faults.bytes(Object::handle));
    CHECK(quota.used() == rig.faults.bytes(Object::handle));
  });
  for (int round = 0; round < 2; ++round) {  // A frozen tag has nothing to save in the second.
    CHECK(releases_in_swap(rig, "b", "a") == 2);
    a.check();
    CHECK(rig.arena.stats("a").resident_bytes == room);
    CHECK(rig.arena.stats("b").resident_bytes == 0);
    CHECK(releases_in_swap(rig, "a", "b") == 2);
    b.check();
  }
  rig.faults.before(Call::map, nullptr);
  CHECK(most_in_use == room);
}

TEST_CASE("a swap with nothing to save reuses memory even if both tags would fit") {
  SmallRig rig;
  rig.arena.configure("out", {.contents = Contents::frozen});
  const Layers in{rig, "in", {1, 2}, 10};
  const Layers out{rig, "out", {2, 1}, 20};
  rig.arena.pause();
  rig.arena.resume("out");

  const std::size_t creates = rig.faults.calls(Call::create);
  const Report report = rig.arena.swap("out", "in");
  CHECK(rig.faults.calls(Call::create) == creates);
  CHECK(report.released_bytes == 3 * SmallRig::window);
  CHECK(report.restored_bytes == 3 * SmallRig::window);
  rig.arena.resume("out");
  in.check();
  out.check();
}

TEST_CASE("a buffer that a swap does not load whole never gets the other tag's memory") {
  const std::string kind = GENERATE("discarded", "marked");
  CAPTURE(kind);
  SmallRig rig{{.quota = Quota{SmallRig::window}}};
  if (kind == "discarded") rig.arena.configure("in", {.contents = Contents::discard});
  const Layers in{rig, "in", {1}, 10};
  if (kind == "marked") rig.arena.mark(in.buffers[0].data(), rig.page, Mark::skip);
  rig.arena.pause();
  const Layers out{rig, "out", {1}, 20};

  CHECK(releases_in_swap(rig, "out", "in") == 1);
  CHECK_FALSE(holds(rig.gpu, in.buffers[0].data(), rig.page, 20));
}

TEST_CASE("a swap does not reuse memory that an importer or a network card may still reach") {
  const bool is_shareable = GENERATE(true, false);
  const MemoryProperties properties{.shareable = is_shareable, .rdma = !is_shareable};
  SmallRig rig{{.quota = Quota{SmallRig::window}}};
  for (const char* tag : {"in", "out"}) rig.arena.set_properties(tag, properties);
  const Layers in{rig, "in", {1}, 10};
  rig.arena.pause();
  const Layers out{rig, "out", {1}, 20};
  CHECK(releases_in_swap(rig, "out", "in") == 1);
  in.check();
}

TEST_CASE("memory that a swap keeps for later buffers does not hold up the first for long") {
  const std::vector<std::size_t> equal(24, 1);
  SmallRig rig{{.quota = Quota{26 * SmallRig::window}}};
  const Layers first{rig, "in", {2}, 1};
  const Layers in{rig, "in", equal, 100};
  rig.arena.pause();
  const Layers out{rig, "out", std::vector<std::size_t>(26, 1), 200};

  const std::size_t unmaps = rig.faults.calls(Call::unmap);
  std::vector<std::size_t> evicted_before_map;
  rig.faults.before(Call::map,
                    [&] { evicted_before_map.push_back(rig.faults.calls(Call::unmap) - unmaps); });
  rig.arena.swap("out", "in");
  rig.faults.before(Call::map, nullptr);
  CHECK(evicted_before_map.at(0) == 18);  // Those that it keeps, and the room for the first.
  first.check();
  in.check();
}

TEST_CASE("a swap keeps no memory for a tag that may overflow while another needs the room") {
  SmallRig rig{{.quota = Quota{2 * SmallRig::window}}};
  const Layers must_fit{rig, "must fit", {2}, 10};
  rig.arena.pause();
  rig.arena.configure("overflows", {.overflow = true});
  const Layers overflows{rig, "overflows", {1}, 20};
  rig.arena.pause();
  const Layers out{rig, "out", {1, 1}, 30};

  CHECK(rig.arena.swap("out", {"must fit", "overflows"}).offloaded_bytes == SmallRig::window);
  must_fit.check();
  overflows.check();
}

TEST_CASE("a swap reuses a shared chunk only when its last alias has been saved") {
  SmallRig rig{{.quota = Quota{small::page}}};
  const Buffer in = rig.filled(rig.page, "in", 1);
  rig.arena.pause();
  GrowableBuffer out = rig.arena.allocate_growable(2 * SmallRig::window, "out");
  out.commit(0, rig.page);
  out.alias(SmallRig::window, out, 0, rig.page);
  upload(rig.gpu, out.data(), rig.page, 2);

  CHECK(releases_in_swap(rig, "out", "in") == 0);
  CHECK(holds(rig.gpu, in, 1));
  rig.arena.swap("in", "out");
  CHECK(holds(rig.gpu, out.data(), rig.page, 2));
  upload(rig.gpu, out.data(), rig.page, 3);
  CHECK(holds(rig.gpu, byte_at(out.data(), SmallRig::window), rig.page, 3));
}

TEST_CASE("a swap that reuses memory loses nothing whichever driver call fails") {
  const Contents contents = GENERATE(Contents::keep, Contents::frozen);
  sweep({small_machine}, [&](Trial& trial) {
    const Quota quota{3 * small::page};
    Rig<small::Fake> rig{{.quota = quota, .threads = 1}};
    for (const char* tag : {"in", "out"}) rig.arena.configure(tag, {.contents = contents});
    const Buffer in[] = {rig.filled(2 * rig.page, "in", 1), rig.filled(rig.page, "in", 2)};
    rig.arena.pause();
    const Buffer out[] = {rig.filled(rig.page, "out", 3), rig.filled(2 * rig.page, "out", 4)};
    rig.arena.pause();
    rig.arena.resume("out");

    trial.attempt([&] { rig.arena.swap("out", "in"); });
    CHECK(quota.used() == rig.arena.stats().resident_bytes);
    quota.set_limit(unlimited);
    rig.arena.resume();
    for (std::size_t i = 0; i < 2; ++i) {
      CHECK(holds(rig.gpu, in[i], 1 + i));
      CHECK(holds(rig.gpu, out[i], 3 + i));
    }
    CHECK(quota.used() == 6 * rig.page);
  });
}

}  // namespace
}  // namespace vmm::test
