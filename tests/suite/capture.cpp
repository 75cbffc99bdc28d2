#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <functional>
#include <stdexcept>
#include <utility>

#include "suite/arena_rig.hpp"
#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

TEST_CASE("memory freed in a capture is given to nobody until it is released") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu, {.quota = Quota{2 * page}}};
  const Stream stream{gpu};
  const Checker checker;
  const void* scratch = nullptr;
  Replay replay = capture(stream, [&] {
    Buffer buffer = allocator.allocate_async(page, stream, "graph");
    scratch = buffer.data();
    write_pattern(stream, buffer.data(), 4_KiB, 1);
    checker.check(stream, buffer.data(), 4_KiB, 1);
    allocator.deallocate_async(std::move(buffer), stream);
  });
  CHECK(allocator.stats().held_bytes == page);
  CHECK(allocator.trim() == 0);

  const Buffer other = allocator.allocate_async(page, stream, "graph");
  CHECK(other.data() != scratch);
  CHECK_OUT_OF(allocator.allocate_async(page, stream, "graph"), Resource::quota);
  upload(gpu, other, 2);
  replay(stream);
  replay(stream);
  stream.synchronize();
  CHECK(checker.finished() == 2);
  CHECK(checker.mismatches() == 0);
  CHECK(holds(gpu, other, 2));

  replay = {};
  allocator.set_limit("another tag", unlimited);
  allocator.release_held("another tag");
  CHECK(allocator.stats().held_bytes == page);
  allocator.release_held("graph");
  CHECK(allocator.stats().held_bytes == 0);
  CHECK(allocator.stats().resident_bytes == page);
}

TEST_CASE("memory that a capture allocated or used is held when it is freed later") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  Buffer used = allocator.allocate(1000);
  Buffer made;
  void* data = used.data();
  const Replay replay = capture(stream, [&] {
    made = allocator.allocate_async(500, stream);
    write_pattern(stream, data, 1000, 1);
    allocator.record_use(data, stream);
  });
  allocator.deallocate_async(std::move(used), stream);
  made.reset();
  CHECK(allocator.stats().held_bytes == 1500);

  replay(stream);
  stream.synchronize();
  CHECK(holds(gpu, data, 1000, 1));
  allocator.release_held();
  CHECK(allocator.stats() == Stats{});
}

TEST_CASE("a capture is not given a block that earlier work on its stream still uses") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  Buffer before = allocator.allocate_async(4_KiB, stream);
  const void* freed = before.data();
  Buffer inside;
  Replay replay;
  const Gate gate{stream};
  allocator.deallocate_async(std::move(before), stream);
  replay = capture(stream, [&] {
    inside = allocator.allocate_async(4_KiB, stream);
    write_pattern(stream, inside.data(), 4_KiB, 1);
  });
  CHECK(inside.data() != freed);
}

TEST_CASE("allocating and freeing on other streams leaves a capture intact") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream capturing{gpu};
  const Stream other{gpu};
  const Buffer result = allocator.allocate(4_KiB);
  Buffer large;
  GrowableBuffer<DefaultBackend> growable;
  const Replay replay = capture(capturing, [&] {
    write_pattern(capturing, result.data(), result.size(), 1);
    large = allocator.allocate(page);
    growable = allocator.allocate_growable(4 * page);
    growable.resize(page);
    allocator.deallocate_async(allocator.allocate_async(page, other, "scratch"), other);
    other.synchronize();
    CHECK(allocator.trim() == page);
  });
  replay(capturing);
  capturing.synchronize();
  CHECK(holds(gpu, result, 1));
}

TEST_CASE("a free with no stream during a capture is reported and unmaps nothing") {
  const Reports reports;
  const auto gpu = open_device(reports.options());
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  Buffer buffer = allocator.allocate(gpu.granularity());
  void* data = buffer.data();
  upload(gpu, data, 4_KiB, 1);
  const auto during_a_capture = [&](const std::function<void()>& free) {
    try {
      static_cast<void>(capture(stream, [&] {
        write_pattern(stream, data, 4_KiB, 2);
        free();
      }));
    } catch (const std::runtime_error&) {
      // A driver may cancel the capture when it refuses the wait.
    }
  };
  during_a_capture(
      [&] { CHECK_REFUSED(allocator.deallocate(data), Cause::invalid_state, "capture"); });
  during_a_capture([&] { buffer.reset(); });
  CHECK(reports.messages().size() == 1);
  CHECK(allocator.stats().held_bytes == gpu.granularity());
  CHECK(holds(gpu, data, 4_KiB, 1));
  allocator.release_held();
  CHECK(allocator.stats() == Stats{});
}

TEST_CASE("backups are unpinned in the background without breaking a capture") {
  const auto gpu = open_device();
  PausableArena arena{gpu};
  arena.configure("a", {.retain = true});
  const Stream stream{gpu};
  const Stream other{gpu};
  Buffer cached = arena.allocate(gpu.granularity(), "a");
  const Buffer target = arena.allocate(4_KiB, "b");
  arena.prepare("a");
  prepare_work();
  const Replay replay = capture(stream, [&] {
    arena.deallocate_async(std::move(cached), other);
    CHECK(comes_true([&] { return arena.host_bytes() == 0; }));
    write_pattern(stream, target.data(), 4_KiB, 1);
  });
  replay(stream);
  stream.synchronize();
  CHECK(holds(gpu, target, 1));
}

}  // namespace
}  // namespace vmm::test
