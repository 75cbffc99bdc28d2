// Which tags and bytes a pause takes, and what the counters say meanwhile.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a pause takes one tag or several or all and reports only what it did") {
  SmallRig rig;
  const Buffer a = rig.filled(rig.page, "a", 1);
  const Buffer b = rig.filled(2 * rig.page, "b", 2);
  const Buffer c = rig.filled(4 * rig.page, "c", 3);
  const Buffer d = rig.filled(8 * rig.page, default_tag, 4);

  CHECK(rig.arena.pause("a").released_bytes == a.size());
  CHECK(holds(rig.gpu, b, 2));
  CHECK(rig.arena.pause({"a", "b", "c", "b"}).released_bytes == b.size() + c.size());
  CHECK(rig.arena.pause().released_bytes == d.size());
  CHECK(rig.arena.resume({"c", "a"}).restored_bytes == a.size() + c.size());
  CHECK(rig.arena.is_paused("b"));
  CHECK(rig.arena.resume().restored_bytes == b.size() + d.size());
  CHECK(holds(rig.gpu, a, 1));
  CHECK(holds(rig.gpu, b, 2));
  CHECK(holds(rig.gpu, c, 3));
  CHECK(holds(rig.gpu, d, 4));
}

TEST_CASE("calls with nothing to do leave the driver alone") {
  SmallRig rig;
  rig.arena.configure("unused", {});
  const Buffer asleep = rig.arena.allocate(1, "asleep");
  const Buffer awake = rig.arena.allocate(1, "awake");
  rig.arena.pause("asleep");
  const std::size_t calls = rig.faults.calls();

  CHECK(rig.arena.pause({"asleep", "unused"}).released_bytes == 0);
  CHECK(rig.arena.pause(std::vector<std::string>{}).released_bytes == 0);
  CHECK(rig.arena.resume({"awake", "unused"}).restored_bytes == 0);
  CHECK(rig.arena.swap("asleep", "awake").kept_bytes == 0);
  rig.arena.freeze("unused");
  rig.arena.unfreeze("awake");
  CHECK(rig.faults.calls() == calls);
  CHECK(rig.arena.allocate(1, "unused"));
}

TEST_CASE("a paused tag refuses more memory by name") {
  SmallRig rig;
  GrowableBuffer growable = rig.arena.allocate_growable(rig.page, "kv");
  rig.arena.pause();
  const char* const reason = "\"kv\" is paused";
  CHECK_REFUSED(rig.arena.allocate(1, "kv"), Cause::invalid_state, reason);
  CHECK_REFUSED(rig.arena.allocate_async(1, {}, "kv"), Cause::invalid_state, reason);
  CHECK_REFUSED(rig.arena.allocate_growable(1, "kv"), Cause::invalid_state, reason);
  CHECK_REFUSED(growable.resize(1), Cause::invalid_state, reason);
  CHECK_REFUSED(rig.arena.mark(growable.data(), 1, Mark::skip), Cause::invalid_state, reason);
}

TEST_CASE("stats and reports are exact even while others take device memory") {
  SmallRig rig;
  rig.arena.configure("kv", {.contents = Contents::discard});
  const Buffer weights = rig.filled(rig.page + 1, "weights", 1);
  const Buffer kv = rig.arena.allocate(3 * rig.page, "kv");
  const Stats awake{.live_buffers = 2,
                    .live_bytes = 4 * rig.page + 1,
                    .resident_bytes = 5 * rig.page,
                    .reserved_bytes = 5 * rig.page};
  CHECK(rig.arena.stats() == awake);
  std::vector<RawAllocation<small::Fake>> others;
  rig.faults.before(Call::unmap, [&] { others.emplace_back(rig.gpu, rig.page); });

  const Report paused = rig.arena.pause();
  CHECK(paused.released_bytes == 5 * rig.page);
  CHECK(paused.kept_bytes == weights.size());
  CHECK(paused.saved_bytes == weights.size());
  CHECK(paused.restored_bytes + paused.loaded_bytes + paused.hoarded_bytes == 0);
  CHECK(rig.arena.stats("weights") == Stats{.live_buffers = 1,
                                            .live_bytes = weights.size(),
                                            .paused_bytes = 2 * rig.page,
                                            .reserved_bytes = 2 * rig.page,
                                            .backup_bytes = in_host_pages(weights.size())});
  rig.faults.before(Call::unmap, {});

  const Report resumed = rig.arena.resume();
  CHECK(resumed.restored_bytes == 5 * rig.page);
  CHECK(resumed.kept_bytes == weights.size());
  CHECK(resumed.loaded_bytes == weights.size());
  CHECK(resumed.released_bytes + resumed.saved_bytes == 0);
  CHECK(rig.arena.stats() == awake);
}

TEST_CASE("freeing while paused gives up the addresses and the backup") {
  SmallRig rig;
  Buffer large = rig.filled(rig.window + 1, "a", 1);
  Buffer streamed = rig.filled(rig.page, "a", 2);
  Buffer small = rig.filled(512, "a", 3);
  Buffer survivor = rig.filled(512, "a", 4);
  rig.arena.pause();
  large.reset();
  small.reset();
  rig.arena.deallocate_async(std::move(streamed), {});
  CHECK(rig.faults.live(Object::reservation) == 1);
  CHECK(rig.arena.stats().backup_bytes == in_host_pages(1024));
  CHECK(comes_true([&] { return rig.arena.host_bytes() == in_host_pages(1024); }));

  CHECK(rig.arena.resume().restored_bytes == rig.page);
  CHECK(holds(rig.gpu, survivor, 4));
  rig.arena.pause();
  survivor.reset();
  CHECK(rig.arena.stats() == Stats{});
}

TEST_CASE("a resume that finds the memory taken leaves the backup whole and can be tried again") {
  const Resource short_of = GENERATE(Resource::device, Resource::quota);
  const Quota quota;
  SmallRig rig{{.quota = quota}};
  short_of == Resource::device ? rig.faults.set_memory(4 * rig.page)
                               : quota.set_limit(4 * rig.page);
  const Buffer a = rig.filled(2 * rig.page, "a", 1);
  const Buffer b = rig.filled(2 * rig.page, "b", 2);
  rig.arena.pause();
  CHECK(quota.used() == 0);
  const Stats asleep = rig.arena.stats();

  VmmAllocator neighbour{rig.gpu, {.quota = quota}};
  Buffer taken = neighbour.allocate(rig.page);
  CHECK_OUT_OF(rig.arena.resume(), short_of, "resume all tags");
  CHECK(rig.arena.stats() == asleep);
  CHECK(quota.used() == rig.page);
  CHECK(rig.has_saved(a, 1));

  taken.reset();
  rig.arena.resume();
  CHECK(quota.used() == 4 * rig.page);
  CHECK(holds(rig.gpu, a, 1));
  CHECK(holds(rig.gpu, b, 2));
}

TEST_CASE("a resume heeds the tag's limit and the margin and takes room from the cache") {
  SmallRig rig;
  rig.faults.set_memory(3 * rig.page);
  const Buffer buffer = rig.filled(2 * rig.page, "a", 1);
  rig.arena.pause();
  rig.arena.set_limit("a", rig.page);
  CHECK_OUT_OF(rig.arena.resume(), Resource::quota, "the limit on tag \"a\"");
  rig.arena.set_limit("a", unlimited);
  rig.arena.set_margin(2 * rig.page);
  CHECK_OUT_OF(rig.arena.resume(), Resource::device);
  rig.arena.set_margin(0);

  rig.arena.deallocate_async(rig.arena.allocate(3 * rig.page, "scratch"), {});
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("only the committed pages of a growable buffer are saved and they can go while paused") {
  SmallRig rig;
  GrowableBuffer kv = rig.arena.allocate_growable(100 * rig.page, "kv");
  const auto at = [&](std::size_t n) { return byte_at(kv.data(), n * rig.page); };
  for (const std::size_t n : {0U, 31U, 32U, 34U, 99U}) {
    kv.commit(n * rig.page, rig.page);
    upload(rig.gpu, at(n), rig.page, n);
  }
  CHECK(rig.arena.pause().saved_bytes == 5 * rig.page);
  CHECK_REFUSED(rig.backup_of(at(1), 1), Cause::invalid_state, "did not keep");

  kv.decommit(32 * rig.page, rig.page);
  kv.decommit(99 * rig.page, rig.page);
  CHECK(rig.arena.stats().paused_bytes == 3 * rig.page);
  CHECK(rig.arena.stats().backup_bytes == 4 * rig.page);
  CHECK(rig.arena.resume().loaded_bytes == 3 * rig.page);
  for (const std::size_t n : {0U, 31U, 34U}) CHECK(holds(rig.gpu, at(n), rig.page, n));
  CHECK_FALSE(rig.faults.access(at(32)));
  CHECK(rig.faults.bytes(Object::handle) == 3 * rig.page);
}

TEST_CASE("skipped bytes are not saved until they are marked again or the buffer is freed") {
  SmallRig rig;
  Buffer buffer = rig.filled(4096, "kv", 1);
  const Buffer neighbour = rig.filled(256, "kv", 2);
  const auto kept_by_a_pause = [&] {
    const std::size_t kept = rig.arena.pause().saved_bytes;
    rig.arena.resume();
    CHECK(holds(rig.gpu, neighbour, 2));
    return kept - neighbour.size();
  };
  rig.arena.mark(byte_at(buffer.data(), 1000), 3096, Mark::skip);
  CHECK(kept_by_a_pause() == 1000);
  CHECK(holds(rig.gpu, buffer.data(), 1000, 1));
  rig.arena.mark(byte_at(buffer.data(), 2000), 96, Mark::inherit);
  CHECK(kept_by_a_pause() == 1096);
  buffer.reset();
  buffer = rig.arena.allocate(4096, "kv");
  CHECK(kept_by_a_pause() == 4096);
}

TEST_CASE("a paused tag comes back as it was saved whatever its options are by then") {
  SmallRig rig;
  rig.arena.configure("poisoned", {.contents = Contents::poison});
  const Buffer poisoned = rig.filled(1000, "poisoned", 1);
  const Buffer kept = rig.filled(1000, "kept", 2);
  rig.arena.pause();
  rig.arena.configure("poisoned", {});
  rig.arena.configure("kept", {.contents = Contents::zero, .verify = true});
  rig.arena.resume();
  CHECK(is_filled(rig.gpu, poisoned.data(), 1000, poison_byte));
  CHECK(holds(rig.gpu, kept, 2));
}

TEST_CASE("a tag that is frozen in its sleep goes on to save the bytes that it had left out") {
  SmallRig rig;
  rig.arena.configure("a", {.contents = Contents::poison});
  const Buffer buffer = rig.filled(1000, "a", 1);
  rig.arena.mark(buffer.data(), 4, Mark::keep);
  rig.arena.pause();
  CHECK_REFUSED(rig.arena.freeze("a"), Cause::invalid_state, "does not keep its contents");
  rig.arena.configure("a", {});
  rig.arena.freeze("a");
  rig.arena.resume();

  CHECK(rig.arena.pause().saved_bytes == 1000);
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer.data(), 4, 1));
  CHECK(is_filled(rig.gpu, byte_at(buffer.data(), 4), 996, poison_byte));
}

TEST_CASE("peer access and memory properties hold for every chunk after a resume") {
  SmallRig rig;
  const MemoryProperties properties{.shareable = true, .rdma = true};
  rig.arena.set_properties("a", properties);
  rig.arena.set_access("a", Device<small::Fake>{1}, Access::read_write);
  const Buffer buffer = rig.arena.allocate(small::chunk + 1, "a");
  for (const Access access : {Access::read_write, Access::read}) {
    if (access == Access::read) rig.arena.freeze("a");
    rig.arena.pause();
    rig.arena.resume();
    for (const std::size_t offset : {std::size_t{0}, small::chunk}) {
      const void* address = byte_at(buffer.data(), offset);
      CHECK(rig.faults.access(address, 0) == access);
      CHECK(rig.faults.access(address, 1) == access);
      CHECK(rig.faults.properties(address) == properties);
    }
    CHECK(rig.faults.live(Object::mapping) == 2);
  }
}

TEST_CASE("an arena refuses bad pointers and sizes and takes empty ones") {
  SmallRig rig;
  const Buffer buffer = rig.filled(1000, "a", 1);
  std::byte foreign{};
  CHECK_FALSE(rig.arena.allocate(0, "a"));
  CHECK_THROWS_AS(rig.arena.allocate(unlimited, "a"), Error);
  CHECK_REFUSED(rig.arena.mark(&foreign, 1, Mark::keep), Cause::invalid_argument, "not in a live");
  CHECK_REFUSED(rig.arena.mark(buffer.data(), 1001, Mark::skip), Cause::invalid_argument);
  CHECK_REFUSED(rig.arena.mark(byte_at(buffer.data(), 2), unlimited, Mark::skip),
                Cause::invalid_argument);
  CHECK_REFUSED(rig.backup_of(buffer.data(), 1), Cause::invalid_state, "is not paused");
  rig.arena.pause();
  CHECK_REFUSED(rig.backup_of(buffer.data(), 1001), Cause::invalid_argument);
  CHECK_REFUSED(rig.arena.read_backup(nullptr, buffer.data(), 1), Cause::invalid_argument, "null");
  CHECK_REFUSED(rig.arena.resume_async("a", {&foreign}), Cause::invalid_argument, "not in a live");
  CHECK(rig.arena.view_backup(nullptr, 0).empty());
  rig.arena.resume_async("a", {Buffer{}.data()}).wait();
  CHECK(holds(rig.gpu, buffer, 1));

  const PausableArena taken{std::move(rig.arena)};
  CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "moved from");
}

}  // namespace
}  // namespace vmm::test
