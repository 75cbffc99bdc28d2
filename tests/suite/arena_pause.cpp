#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <utility>
#include <vector>

#include "suite/arena_rig.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

TEST_CASE("the core names work together") {
  require_device();
  const std::size_t shrink = device_is_cuda ? 1 : 1024;
  vmm::Device<vmm::DefaultBackend> gpu{0};

  vmm::RawAllocation page{gpu, 2_MiB};
  vmm::Reservation range{gpu, 1_GiB};
  vmm::Mapping mapping = range.map(0, page);
  mapping.set_access(gpu, vmm::Access::read);

  vmm::Quota quota{20_GiB};
  vmm::VmmAllocator allocator{gpu, {.quota = quota}};
  vmm::Buffer scratch = allocator.allocate(100_MiB, "scratch");

  vmm::PausableArena arena{gpu};
  arena.configure("kv", {.contents = vmm::Contents::discard});
  vmm::Buffer weights = arena.allocate(8_GiB / shrink, "weights");
  vmm::Buffer kv = arena.allocate(4_GiB / shrink, "kv");

  std::vector<std::byte> file = pattern(1_MiB, 1);
  gpu.copy(weights.data(), file.data(), file.size());

  arena.prepare("weights");
  vmm::Report report = arena.pause();
  arena.resume("weights");
  bool asleep = arena.is_paused("kv");
  vmm::Stats stats = arena.stats("kv");

  CHECK(asleep);
  CHECK(report.released_bytes == weights.size() + kv.size());
  CHECK(report.saved_bytes == weights.size());
  CHECK(stats == Stats{.live_buffers = 1,
                       .live_bytes = kv.size(),
                       .paused_bytes = kv.size(),
                       .reserved_bytes = kv.size()});
  CHECK(holds(gpu, weights.data(), 1_MiB, 1));
}

TEST_CASE("a captured graph replays after pauses that gave all memory back") {
  WatchedRig<DefaultBackend> rig;
  rig.arena.configure("kv", {.contents = Contents::discard});
  const Buffer weights = rig.filled(rig.page + 5, "weights", 1);
  const Buffer bias = rig.filled(100, "weights", 2);
  const Buffer kv = rig.arena.allocate(rig.page, "kv");
  const Stream stream{rig.gpu};
  const Checker checker;
  const Replay replay = capture(stream, [&] {
    checker.check(stream, weights.data(), weights.size(), 1);
    checker.check(stream, bias.data(), bias.size(), 2);
    write_pattern(stream, kv.data(), kv.size(), 3);
  });

  for (int cycle = 0; cycle < 3; ++cycle) {
    rig.arena.pause();
    CHECK(rig.faults.live(Object::handle) == 0);
    CHECK(rig.faults.live(Object::mapping) == 0);
    rig.arena.resume();
    replay(stream);
    stream.synchronize();
    CHECK(holds(rig.gpu, kv, 3));
  }
  CHECK(checker.finished() == 6);
  CHECK(checker.mismatches() == 0);
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("a buffer of several windows comes back whole from host memory and from disk") {
  RealRig rig;
  rig.arena.configure("a", {.storage = GENERATE(Storage::host, Storage::disk)});
  const Buffer buffer = rig.filled(32 * rig.page + 4099, "a", 1);
  CHECK(rig.arena.pause().saved_bytes == buffer.size());
  CHECK(rig.arena.resume().loaded_bytes == buffer.size());
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a pause waits for work on any stream and keeps its result") {
  RealRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  const Stream stream{rig.gpu};
  rig.arena.prepare();
  Gate gate{stream};
  write_pattern(stream, buffer.data(), buffer.size(), 2);
  gate.open_after(std::chrono::milliseconds{50});
  rig.arena.pause();
  CHECK(rig.has_saved(buffer, 2));
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 2));
}

TEST_CASE("zero and poison fill all but the bytes that are marked to keep") {
  const auto [contents, filler] =
      GENERATE(std::pair{Contents::zero, std::byte{0}}, std::pair{Contents::poison, poison_byte});
  RealRig rig;
  rig.arena.configure("kv", {.contents = contents});
  for (const std::size_t size : {std::size_t{2000}, rig.page + 3}) {
    const Buffer buffer = rig.filled(size, "kv", 1);
    rig.arena.mark(byte_at(buffer.data(), 1001), 4, Mark::keep);
    CHECK(rig.arena.pause().saved_bytes == 4);
    rig.arena.resume();
    Bytes wanted(size, filler);
    std::copy_n(pattern(1005, 1).begin() + 1001, 4, wanted.begin() + 1001);
    CHECK(rig.has(buffer, wanted));
  }
}

TEST_CASE("a pause during a capture is an error that unmaps nothing") {
  RealRig rig;
  const Buffer buffer = rig.filled(1000, "a", 1);
  const Stream stream{rig.gpu};
  try {
    capture(stream, [&] { CHECK_THROWS_AS(rig.arena.pause(), Error); });
  } catch (const std::runtime_error&) {
    // The driver may cancel the capture.
  }
  CHECK_FALSE(rig.arena.is_paused("a"));
  CHECK(holds(rig.gpu, buffer, 1));
  CHECK(rig.arena.pause().released_bytes == rig.page);
}

TEST_CASE("a capture survives a resume and the clean-up that follows one") {
  RealRig rig;
  const Buffer before = rig.filled(8 * rig.page, "before", 1);
  const Buffer during = rig.filled(rig.page, "during", 2);
  const Stream stream{rig.gpu};
  const Checker checker;
  rig.arena.pause();

  rig.arena.resume("before");
  const Replay replay = capture(stream, [&] {
    checker.check(stream, before.data(), 4_KiB, 1);
    rig.arena.resume("during");
    checker.check(stream, during.data(), 4_KiB, 2);
    CHECK(comes_true([&] { return rig.arena.host_bytes() == 0; }));
  });
  replay(stream);
  stream.synchronize();
  CHECK(checker.finished() == 2);
  CHECK(checker.mismatches() == 0);
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("a resume does not wait for other work on the device") {
  RealRig rig;
  rig.arena.configure("a", {.retain = true});
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  const Stream stream{rig.gpu};
  rig.arena.pause();
  Gate gate{stream};
  rig.arena.resume();
  CHECK(gate.is_closed());
  gate.open();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a pause drains pending frees and the cache and backs up neither") {
  RealRig rig;
  const Stream stream{rig.gpu};
  const Buffer kept = rig.filled(rig.page, "a", 1);
  Buffer large = rig.arena.allocate(2 * rig.page, "a");
  Buffer small = rig.arena.allocate_async(1000, stream, "a");
  Gate gate{stream};
  write_pattern(stream, large.data(), large.size(), 2);
  rig.arena.deallocate_async(std::move(large), stream);
  rig.arena.deallocate_async(std::move(small), stream);
  CHECK(rig.arena.stats().cached_bytes == 3 * rig.page);
  gate.open_after(std::chrono::milliseconds{20});

  const Report report = rig.arena.pause();
  CHECK(report.released_bytes == 4 * rig.page);
  CHECK(report.saved_bytes == rig.page);
  CHECK(rig.arena.resume().restored_bytes == rig.page);
  CHECK(rig.arena.stats().cached_bytes == 0);
  CHECK(holds(rig.gpu, kept, 1));
}

TEST_CASE("memory that is held for a graph is paused and resumed with its contents") {
  RealRig rig;
  const Stream stream{rig.gpu};
  const Checker checker;
  Buffer buffer = rig.filled(1024, "a", 1);
  const Replay replay = capture(stream, [&] {
    checker.check(stream, buffer.data(), 1024, 1);
    rig.arena.deallocate_async(std::move(buffer), stream);
  });
  CHECK(rig.arena.pause().saved_bytes == 1024);
  rig.arena.resume();
  replay(stream);
  stream.synchronize();
  CHECK(checker.finished() == 1);
  CHECK(checker.mismatches() == 0);

  rig.arena.pause();
  rig.arena.release_held();
  CHECK(rig.arena.stats() == Stats{});
}

TEST_CASE("aliases are charged once and stay shared after a pause") {
  RealRig rig;
  GrowableBuffer pool = rig.arena.allocate_growable(2 * rig.page, "kv");
  GrowableBuffer view = rig.arena.allocate_growable(rig.page, "kv");
  pool.resize(2 * rig.page);
  view.alias(0, pool, rig.page, rig.page);
  upload(rig.gpu, view.data(), rig.page, 1);

  CHECK(rig.arena.pause().released_bytes == 2 * rig.page);
  CHECK(rig.arena.resume().restored_bytes == 2 * rig.page);
  CHECK(holds(rig.gpu, byte_at(pool.data(), rig.page), rig.page, 1));
  upload(rig.gpu, byte_at(pool.data(), rig.page), 1000, 2);
  CHECK(holds(rig.gpu, view.data(), 1000, 2));
}

TEST_CASE("exported memory cannot be paused until the last import is gone") {
  RealRig rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer plain = rig.filled(1000, "plain", 1);
  const Buffer shared = rig.filled(1000, "shared", 2);
  {
    const ImportedBuffer imported{rig.gpu, rig.arena.export_buffer(shared.data())};
    CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "would free nothing");
    CHECK_FALSE(rig.arena.is_paused("plain"));
    upload(rig.gpu, imported, 3);
  }
  rig.arena.pause();
  CHECK_REFUSED(rig.arena.export_buffer(shared.data()), Cause::invalid_state, "is paused");
  rig.arena.resume();
  CHECK(holds(rig.gpu, ImportedBuffer{rig.gpu, rig.arena.export_buffer(shared.data())}, 3));
}

TEST_CASE("an export shows no old bytes in memory that a resume has recycled") {
  WatchedRig<DefaultBackend> rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer buffer = rig.filled(1000, "shared", 1);
  rig.arena.pause();
  // Drivers mostly hand out zeros, so make the new page dirty before the library can clear it.
  bool dirtied = false;
  rig.faults.before(Call::fill, [&] {
    if (!std::exchange(dirtied, true)) upload(rig.gpu, buffer.data(), rig.page, 2);
  });
  rig.arena.resume();
  REQUIRE(dirtied);

  const ImportedBuffer imported{rig.gpu, rig.arena.export_buffer(buffer.data())};
  CHECK(holds(rig.gpu, imported, 1));
  CHECK(is_filled(rig.gpu, byte_at(imported.data(), 1000), rig.page - 1000, std::byte{0}));
}

TEST_CASE("many small buffers share pages and come back from a few copies") {
  constexpr std::size_t count = 3000;
  WatchedRig<DefaultBackend> rig;
  const Stream stream{rig.gpu};
  const Checker checker;
  std::vector<void*> buffers;
  for (std::size_t i = 0; i < count; ++i) {
    buffers.push_back(rig.arena.allocate(4_KiB, "a").release());
    write_pattern(stream, buffers.back(), 4_KiB, i);
  }
  const Report report = rig.arena.pause();
  CHECK(report.released_bytes <= count * 4_KiB + rig.page);
  CHECK(rig.arena.stats().backup_bytes <= count * 4_KiB + 64_KiB);
  rig.arena.resume();
  CHECK(rig.faults.calls(Call::copy) <= 4);
  for (std::size_t i = 0; i < count; ++i) checker.check(stream, buffers[i], 4_KiB, i);
  stream.synchronize();
  CHECK(checker.finished() == count);
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("the real driver loses nothing whichever call of a pause or a resume fails") {
  require_device();
  sweep({}, [](Trial& trial) {
    Rig<Faulty<DefaultBackend>> rig;
    rig.arena.configure("a", {.retain = true});
    const Buffer small = rig.filled(1000, "a", 1);
    const Buffer large = rig.arena.allocate(rig.page, "a");
    rig.arena.mark(byte_at(large.data(), 8_KiB), rig.page - 8_KiB, Mark::skip);
    upload(rig.gpu, large.data(), 8_KiB, 2);
    if (!trial.attempt([&] {
          rig.arena.pause();
          rig.arena.resume();
        })) {
      CHECK(rig.arena.stats().resident_bytes == (rig.arena.is_paused("a") ? 0 : 2 * rig.page));
      rig.arena.resume();
    }
    CHECK(holds(rig.gpu, small, 1));
    CHECK(holds(rig.gpu, large.data(), 8_KiB, 2));
  });
}

}  // namespace
}  // namespace vmm::test
