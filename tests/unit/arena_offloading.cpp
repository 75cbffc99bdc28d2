#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "support/temporary_file.hpp"
#include "unit/arena_small.hpp"
#include "vmm/arena_group.hpp"
#include "vmm/region.hpp"

namespace vmm::test::small {
namespace {

/// A buffer in chunks of one page, which holds `pattern(size, seed)`.
Buffer paged_buffer(Rig<Fake>& rig, std::size_t pages, const char* tag, std::uint64_t seed) {
  Buffer buffer = rig.arena.allocate_with(pages * page, tag, {.chunk_size = page});
  upload(rig.gpu, buffer, seed);
  return buffer;
}

/// Where the driver has each page: "d" on the device, "h" on the host, and "-" unmapped.
template <class Owner>
std::string locations_of(const Faults& faults, const Owner& owner) {
  std::string text;
  for (std::size_t offset = 0; offset < owner.size(); offset += page) {
    const auto properties = faults.properties(byte_at(owner.data(), offset));
    text += !properties ? '-' : properties->location == Location::host ? 'h' : 'd';
  }
  return text;
}

TEST_CASE("an offload takes the end of the latest buffer first, and counts exactly") {
  const Quota quota;
  SmallRig rig{{.quota = quota}};
  const Buffer tiny = rig.filled(100, "t", 1);
  const Buffer older = paged_buffer(rig, 2, "t", 2);
  const Buffer newer = paged_buffer(rig, 2, "t", 3);

  const Report report = rig.arena.offload("t", 1);
  CHECK(locations_of(rig.faults, newer) == "dh");
  CHECK(report.offloaded_bytes == page);
  CHECK(report.released_bytes == page);
  CHECK(report.saved_bytes == page);

  rig.arena.offload("t", 2 * page);
  CHECK(locations_of(rig.faults, tiny) + locations_of(rig.faults, older) == "ddh");
  CHECK(rig.arena.stats().offloaded_bytes == 3 * page);
  CHECK(rig.arena.stats().paused_bytes == 0);
  CHECK(rig.arena.host_bytes() == 3 * page);
  CHECK(quota.used() == 2 * page);
  CHECK(rig.faults.bytes(Object::handle) == 2 * page);
  CHECK(rig.arena.generation("t") == 2);
  CHECK_FALSE(rig.arena.is_paused("t"));
  CHECK(rig.arena.is_writable(newer.data()));

  quota.set_limit(4 * page);
  CHECK_OUT_OF(rig.arena.resume("t"), Resource::quota, "resume");
  CHECK(rig.arena.stats().offloaded_bytes == 3 * page);
  quota.set_limit(5 * page);
  CHECK(rig.arena.resume("t").loaded_bytes == 3 * page);
  CHECK(rig.arena.host_bytes() == 0);
  CHECK(holds(rig.gpu, older, 2));
  CHECK(holds(rig.gpu, newer, 3));
}

TEST_CASE("ranges move the chunks that they touch, in any tags") {
  SmallRig rig;
  const Buffer a = paged_buffer(rig, 4, "a", 1);
  const Buffer b = paged_buffer(rig, 2, "b", 2);
  const std::array ranges{ByteRange{byte_at(a.data(), 2 * page - 1), 2},
                          ByteRange{b.data(), unlimited}, ByteRange{},
                          ByteRange{nullptr, unlimited}};
  rig.arena.offload_ranges(ranges);
  CHECK(locations_of(rig.faults, a) + locations_of(rig.faults, b) == "dhhdhh");
  rig.arena.resume_range(byte_at(a.data(), page), page);
  CHECK(locations_of(rig.faults, a) == "ddhd");
  CHECK(rig.arena.offload_ranges({}).offloaded_bytes == 0);
  CHECK(holds(rig.gpu, a, 1));
}

TEST_CASE("offloading refuses what it cannot do, and says why") {
  SmallRig rig;
  const Buffer buffer = paged_buffer(rig, 2, "t", 1);
  const int elsewhere = 0;
  CHECK_REFUSED(rig.arena.offload("typo"), Cause::invalid_argument, "typo");
  CHECK_REFUSED(rig.arena.prepare_offload("typo"), Cause::invalid_argument, "typo");
  CHECK_REFUSED(rig.arena.offload_range(&elsewhere, 1), Cause::invalid_argument, "live buffer");
  CHECK_REFUSED(rig.arena.offload_range(buffer.data(), 3 * page), Cause::invalid_argument);
  CHECK_REFUSED(rig.arena.allocate_with(page, "t", {.chunk_size = 1}), Cause::invalid_argument,
                "chunk_size");
  const MemoryProperties on_host{.location = Location::host};
  CHECK_REFUSED(rig.arena.set_properties("new", on_host), Cause::invalid_argument, "offload");
  CHECK_REFUSED((Region{rig.gpu, page, {.properties = on_host}}), Cause::invalid_argument);
  rig.arena.pause();
  CHECK_REFUSED(rig.arena.offload_range(buffer.data(), 1), Cause::invalid_state,
                R"(offload_range: tag "t" is paused)");
  CHECK(rig.arena.offload("t").offloaded_bytes == 0);
}

TEST_CASE("a device that cannot offload says so") {
  WatchedRig<Host> rig{{}, {.granularity = page, .offloading = false}};
  const Buffer buffer = rig.arena.allocate(page, "t");
  const ErrorIs is_unavailable{Cause::unavailable, "offloading needs"};
  CHECK_REFUSED(rig.arena.offload("t"), is_unavailable);
  CHECK_REFUSED(rig.arena.prepare_offload("t"), is_unavailable);
  CHECK_REFUSED(rig.arena.configure("t", {.overflow = true}), is_unavailable);
  CHECK_REFUSED(rig.arena.allocate_with(page, "t", {.offloaded_bytes = 1}), is_unavailable);
}

TEST_CASE("a buffer can start offloaded, with no copy and no device memory for that part") {
  const Quota quota{page};
  SmallRig rig{{.quota = quota}};
  const Buffer buffer =
      rig.arena.allocate_with(3 * page, "t", {.offloaded_bytes = page + 1, .chunk_size = page});
  GrowableBuffer growable = rig.arena.allocate_growable(page, "t");
  growable.commit_offloaded(0, page);
  CHECK(locations_of(rig.faults, buffer) == "dhh");
  CHECK(rig.arena.stats().offloaded_bytes == 3 * page);
  CHECK(rig.faults.calls(Call::copy) == 0);

  rig.arena.move_buffer(buffer.data(), "other");
  CHECK(rig.arena.stats("other").resident_bytes == page);
  CHECK(rig.arena.stats("other").offloaded_bytes == 2 * page);
  CHECK(rig.arena.stats("t").offloaded_bytes == page);
}

TEST_CASE("an offload keeps a frozen tag read-only, and a peer's access") {
  SmallRig rig;
  const Buffer buffer = paged_buffer(rig, 2, "w", 1);
  rig.arena.set_access("w", Device<Fake>{1}, Access::read);
  rig.arena.freeze("w");
  rig.arena.offload("w");
  CHECK(rig.faults.access(buffer.data()) == Access::read);
  CHECK(rig.faults.access(buffer.data(), 1) == Access::read);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("aliases move together, and stay shared through a pause, whichever driver call fails") {
  sweep({small_machine, 2}, [](Trial& trial) {
    Rig<Fake> rig{{.threads = 1}};
    GrowableBuffer a = rig.arena.allocate_growable(2 * page, "kv");
    GrowableBuffer b = rig.arena.allocate_growable(page, "kv");
    a.resize(2 * page);
    b.resize(page);
    upload(rig.gpu, a.data(), page, 1);
    b.alias(0, a, 0, page);
    if (trial.attempt([&] { rig.arena.offload_range(b.data(), page); })) {
      CHECK(locations_of(trial.faults, a) + locations_of(trial.faults, b) == "hdh");
      CHECK(rig.arena.stats().offloaded_bytes == page);
      CHECK(rig.arena.pause().saved_bytes == page);
    }
    rig.arena.resume();
    CHECK(locations_of(trial.faults, a) + locations_of(trial.faults, b) == "ddd");
    CHECK(rig.arena.stats().resident_bytes == 2 * page);
    CHECK(holds(rig.gpu, b, 1));
    upload(rig.gpu, b, 2);
    CHECK(holds(rig.gpu, a.data(), page, 2));
  });
}

TEST_CASE("a pause frees offloaded memory whose contents it does not keep") {
  SmallRig rig;
  const Contents contents = GENERATE(Contents::discard, Contents::zero);
  rig.arena.configure("kv", {.contents = contents});
  const Buffer buffer = paged_buffer(rig, 3, "kv", 1);
  rig.arena.mark(buffer.data(), 100, Mark::keep);
  rig.arena.offload("kv");
  rig.arena.pause();
  CHECK(rig.arena.stats().offloaded_bytes == (contents == Contents::discard ? page : 0));
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer.data(), 100, 1));
  if (contents == Contents::zero) {
    CHECK(is_filled(rig.gpu, byte_at(buffer.data(), 100), buffer.size() - 100, std::byte{0}));
  }
}

TEST_CASE("a release counts only device memory, and a swap leaves offloaded memory alone") {
  SmallRig rig;
  const Buffer a = paged_buffer(rig, 4, "a", 1);
  const Buffer b = paged_buffer(rig, 1, "b", 2);
  rig.arena.offload_range(a.data(), 2 * page);
  const Report released = rig.arena.release("a", page);
  CHECK(released.released_bytes == page);
  CHECK(rig.has_saved(a, 1));
  rig.arena.swap("b", "a");
  CHECK(locations_of(rig.faults, a) == "hhdd");
  CHECK(holds(rig.gpu, a, 1));
}

TEST_CASE("a file is loaded into offloaded memory, and not read again after a pause") {
  SmallRig rig;
  const Buffer buffer = rig.arena.allocate_with(page, "w", {.offloaded_bytes = unlimited});
  const TemporaryFile file{pattern(page, 1)};
  rig.arena.load(buffer.data(), page, {.path = file.path(), .immutable = true});
  CHECK(rig.arena.pause().saved_bytes == 0);
  CHECK(rig.arena.resume_with("w", {.keep_offloaded = true}).loaded_bytes == 0);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a free gives back offloaded memory, in stream order and while paused too") {
  SmallRig rig;
  const Stream stream{rig.gpu};
  Buffer first = rig.filled(page, "t", 1);
  Buffer second = rig.filled(page, "t", 2);
  rig.arena.offload("t");
  rig.arena.deallocate_async(std::move(first), stream);
  stream.synchronize();
  CHECK(rig.arena.stats().cached_bytes == page);
  CHECK(locations_of(rig.faults, rig.arena.allocate(page, "t")) == "d");
  rig.arena.pause();
  CHECK(rig.arena.stats().offloaded_bytes == page);
  second = {};
  CHECK(rig.arena.stats() == Stats{});
  CHECK(rig.faults.live(Object::host_handle) == 0);
}

TEST_CASE("an offload runs the hooks of a pause and a resume, and can be cancelled") {
  bool cancels = true;
  SmallRig rig{{.on_progress = [&](std::size_t, std::size_t) {
    if (cancels) throw Cancelled{};
  }}};
  std::string calls;
  rig.arena.configure(
      "t", {.before_unmap = [&] { calls += "unmap "; }, .after_remap = [&] { calls += "remap "; }});
  rig.arena.set_hooks({.before_unmap = [&](const auto& tags) { calls += tags.at(0) + " "; },
                       .after_change = [&](const auto&) { calls += "change "; }});
  const Buffer buffer = paged_buffer(rig, 2, "t", 1);
  CHECK_THROWS_AS(rig.arena.offload("t"), Cancelled);
  CHECK(rig.arena.host_bytes() == 0);
  CHECK(std::exchange(calls, "") == "unmap t change remap ");
  cancels = false;
  rig.arena.offload("t");
  CHECK(std::exchange(calls, "") == "unmap t change remap ");
  rig.arena.resume();
  rig.arena.resume();
  CHECK(calls == "unmap t change remap ");
}

TEST_CASE("offloaded memory is under the host cap, where retained backups give way to it") {
  SmallRig rig{{.max_host_bytes = 2 * page}};
  rig.arena.configure("cached", {.retain = true});
  const Buffer cached = rig.filled(page, "cached", 1);
  rig.arena.pause();
  rig.arena.resume();
  const Buffer buffer = paged_buffer(rig, 3, "t", 2);
  CHECK_OUT_OF(rig.arena.offload("t"), Resource::host, "offload");
  CHECK(rig.faults.live(Object::host_handle) == 0);
  CHECK(rig.arena.offload("t", 2 * page).offloaded_bytes == 2 * page);
  CHECK(rig.arena.stats("cached").backup_bytes == 0);
}

TEST_CASE("an offload that was prepared, or follows one that was retained, creates no memory") {
  SmallRig rig;
  rig.arena.configure("t", {.retain = true});
  const Buffer buffer = paged_buffer(rig, 3, "t", 1);
  rig.arena.prepare_offload("t", 2 * page);
  rig.arena.prepare_offload("t", 2 * page);
  CHECK(rig.arena.host_bytes() == 2 * page);
  CHECK(rig.arena.stats().offloaded_bytes == 0);
  REQUIRE(comes_true([&] { return rig.faults.live(Object::host_handle) == 2; }));
  for (int round = 0; round < 2; ++round) {
    const std::size_t before = rig.faults.calls(Call::create);
    rig.arena.offload("t", 2 * page);
    CHECK(rig.faults.calls(Call::create) == before);
    rig.arena.resume("t");
  }
  CHECK(holds(rig.gpu, buffer, 1));
  SECTION("drop_backups gives it back") { rig.arena.drop_backups(); }
  SECTION("it gives way to a pause") {
    rig.arena.set_max_host_bytes(3 * page);
    rig.arena.pause();
  }
  CHECK(rig.faults.live(Object::host_handle) == 0);
}

TEST_CASE("an offload right after its preparation creates each chunk once") {
  SmallRig rig;
  const Buffer buffer = paged_buffer(rig, 16, "t", 1);
  const std::size_t before = rig.faults.calls(Call::create);
  rig.arena.prepare_offload("t");
  rig.arena.offload("t");
  CHECK(rig.faults.calls(Call::create) == before + 16);
  CHECK(rig.arena.host_bytes() == buffer.size());
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("every kind of allocation overflows, whichever driver call fails") {
  sweep({small_machine}, [](Trial& trial) {
    const Quota quota{page};
    Rig<Fake> rig{{.quota = quota}};
    rig.arena.configure("kv", {.overflow = true});
    const Stream stream{rig.gpu};
    {
      std::vector<Buffer> buffers;
      GrowableBuffer growable = rig.arena.allocate_growable(2 * page, "kv");
      const bool done = trial.attempt([&] {
        buffers.push_back(rig.arena.allocate_with(2 * page, "kv", {.chunk_size = page}));
        buffers.push_back(rig.arena.allocate(100, "kv"));
        buffers.push_back(rig.arena.allocate_async(2 * page, stream, "kv"));
        growable.resize(2 * page);
      });
      const Stats stats = rig.arena.stats();
      CHECK(stats.offloaded_bytes == trial.faults.bytes(Object::host_handle));
      CHECK(stats.resident_bytes == trial.faults.bytes(Object::handle));
      if (done) CHECK(stats.resident_bytes + stats.offloaded_bytes == 7 * page);
      if (trial.faults.injected() == 0) CHECK(locations_of(trial.faults, buffers[0]) == "dh");
      for (const Buffer& buffer : buffers) {
        upload(rig.gpu, buffer, 1);
        CHECK(holds(rig.gpu, buffer, 1));
      }
    }
    rig.arena.trim();
    CHECK(rig.arena.host_bytes() == 0);
  });
}

TEST_CASE("a tag overflows only after the cache has made room, and leaves the driver some") {
  SmallRig rig;
  rig.faults.set_memory(20 * page);
  rig.arena.configure("kv", {.overflow = true});
  const Stream stream{rig.gpu};
  rig.arena.deallocate_async(rig.arena.allocate(4 * page, "other"), stream);
  const Buffer fits = paged_buffer(rig, 3, "kv", 1);
  const Buffer overflows = paged_buffer(rig, 3, "kv", 2);
  CHECK(locations_of(rig.faults, fits) + locations_of(rig.faults, overflows) == "ddddhh");
  CHECK_OUT_OF(rig.arena.allocate(17 * page, "other"), Resource::device);

  rig.arena.set_max_host_bytes(2 * page);
  CHECK_OUT_OF(rig.arena.allocate(page, "kv"), Resource::host);
  CHECK_OUT_OF(rig.arena.resume_range(overflows.data(), unlimited), Resource::device);
}

TEST_CASE("a cache that is too small for all of an overflow still makes room for some") {
  const Faults faults{small_machine};
  Rig<Fake> rig{{.quota = Quota{3 * page}}};
  rig.arena.configure("kv", {.overflow = true});
  const Stream stream{rig.gpu};
  rig.arena.deallocate_async(rig.arena.allocate(2 * page, "other"), stream);
  stream.synchronize();
  CHECK(locations_of(faults, paged_buffer(rig, 5, "kv", 1)) == "dddhh");
}

TEST_CASE("committing ahead offloads no page that the cache can make room for") {
  const Faults faults{small_machine};
  Rig<Fake> rig{{.quota = Quota{4 * page}}};
  rig.arena.configure("kv", {.overflow = true});
  const Stream stream{rig.gpu};
  rig.arena.deallocate_async(rig.arena.allocate(3 * page, "other"), stream);
  GrowableBuffer kv = rig.arena.allocate_growable(2 * page, "kv", {.page_size = 2 * page});
  GrowableBuffer next_in_turn = rig.arena.allocate_growable(page, "kv");
  kv.commit_ahead(2 * page);
  next_in_turn.commit_ahead(page);
  REQUIRE(comes_true([&] { return next_in_turn.committed_bytes() == page; }));
  kv.resize(2 * page);
  CHECK(rig.arena.stats("kv").offloaded_bytes == 0);
}

TEST_CASE("a tag that may overflow takes no room that another one needs to resume") {
  Quota quota;
  SmallRig rig{{.quota = quota}};
  rig.arena.configure("kv", {.overflow = true});
  const Buffer kv = paged_buffer(rig, 2, "kv", 1);
  const Buffer weights = paged_buffer(rig, 2, "weights", 2);
  rig.arena.pause();
  quota.set_limit(3 * page);
  SECTION("in a resume") { rig.arena.resume(); }
  SECTION("in a transfer") { rig.arena.resume_async().wait(); }
  SECTION("in a swap, where the other side makes room first") {
    const Buffer old = paged_buffer(rig, 3, "old", 3);
    rig.arena.swap("old", {"kv", "weights"});
  }
  CHECK(locations_of(rig.faults, weights) + locations_of(rig.faults, kv) == "dddh");
  CHECK(holds(rig.gpu, kv, 1));
}

TEST_CASE("a resume that overflows fills a page that its first attempt could not unmap") {
  SmallRig rig;
  rig.arena.configure("kv", {.contents = Contents::poison, .overflow = true});
  const Buffer buffer = paged_buffer(rig, 2, "kv", 1);
  rig.arena.pause();
  rig.arena.set_limit("kv", page);
  rig.faults.fail_nth(Call::unmap, 1);
  rig.arena.resume();
  REQUIRE(rig.faults.injected() == 1);
  CHECK(is_filled(rig.gpu, buffer.data(), buffer.size(), poison_byte));
}

TEST_CASE("memory that the rollback of an offload cannot unmap is counted until a resume") {
  SmallRig rig;
  const Buffer buffer = paged_buffer(rig, 2, "t", 1);
  rig.faults.before(Call::unmap, [&] {
    if (locations_of(rig.faults, buffer) == "dh") rig.faults.fail_all(Call::unmap);
  });
  CHECK_REFUSED(rig.arena.offload("t"), Cause::driver, "injected");
  rig.faults.before(Call::unmap, {});
  rig.faults.heal();
  CHECK(rig.arena.is_paused("t"));
  CHECK(rig.arena.stats().offloaded_bytes == page);
  CHECK(rig.arena.host_bytes() == page);
  rig.arena.resume();
  CHECK(rig.arena.host_bytes() == 0);
  CHECK(locations_of(rig.faults, buffer) == "dd");
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a group offloads and comes back in all of its arenas, or in none") {
  const Faults faults{small_machine};
  Rig<Fake> first;
  Rig<Fake> second{{.max_host_bytes = page}};
  const Buffer a = paged_buffer(first, 2, "t", 1);
  const Buffer b = paged_buffer(second, 2, "t", 2);
  const auto both = [&] { return locations_of(faults, a) + locations_of(faults, b); };
  ArenaGroup<Fake> group{{&first.arena, &second.arena}};
  CHECK_OUT_OF(group.offload("t"), Resource::host, "arena 1");
  CHECK(both() == "dddd");
  CHECK(group.offload("t", page).at(1).offloaded_bytes == page);
  CHECK(both() == "dhdh");

  second.arena.set_limit("t", page);
  CHECK_OUT_OF(group.resume("t"), Resource::quota, "arena 1");
  CHECK(both() == "dhdh");
  second.arena.set_limit("t", unlimited);
  group.resume("t");
  CHECK(both() == "dddd");
  CHECK(holds(first.gpu, a, 1));
  CHECK(holds(second.gpu, b, 2));
}

}  // namespace
}  // namespace vmm::test::small
