#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <utility>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

using namespace std::chrono_literals;

/// An allocator under a quota of some pages, and two streams.
struct Ordered {
  explicit Ordered(std::size_t pages = 64) : quota{pages * page} {}

  /// Frees `buffer` on `first`, behind work that writes and checks it.
  void* use_and_free(Buffer buffer) {
    void* data = buffer.data();
    write_pattern(first, data, 4_KiB, 1);
    delay(first, 2ms);
    checker.check(first, data, 4_KiB, 1);
    allocator.deallocate_async(std::move(buffer), first);
    return data;
  }

  Device<DefaultBackend> gpu = open_device();
  std::size_t page = gpu.granularity();
  Quota quota;
  VmmAllocator<DefaultBackend> allocator{gpu, {.quota = quota}};
  Stream<DefaultBackend> first{gpu};
  Stream<DefaultBackend> second{gpu};
  Checker checker;
};

TEST_CASE("a free on a stream returns at once and the block stays mapped and charged") {
  Ordered t;
  Buffer buffer = t.allocator.allocate_async(t.page, t.first);
  Gate gate{t.first};
  t.use_and_free(std::move(buffer));
  CHECK(t.allocator.trim() == 0);
  CHECK(gate.is_closed());
  CHECK(t.allocator.stats().live_bytes == 0);
  CHECK(t.allocator.stats().pending_bytes == t.page);
  CHECK(t.quota.used() == t.page);

  gate.open();
  t.first.synchronize();
  CHECK(t.checker.mismatches() == 0);
  CHECK(t.allocator.trim() == t.page);
  CHECK(t.allocator.stats() == Stats{});
  CHECK(t.quota.used() == 0);
}

TEST_CASE("a freed block is reused at once on its own stream and by nobody else") {
  Ordered t;
  for (const std::size_t size : {4_KiB, t.page}) {
    Buffer buffer = t.allocator.allocate_async(size, t.first);
    Gate gate{t.first};
    const void* freed = t.use_and_free(std::move(buffer));
    const Buffer elsewhere = t.allocator.allocate_async(size, t.second);
    const Buffer plain = t.allocator.allocate(size);
    const Buffer again = t.allocator.allocate_async(size, t.first);
    CHECK(elsewhere.data() != freed);
    CHECK(plain.data() != freed);
    CHECK(again.data() == freed);
    CHECK(gate.is_closed());
    gate.open();
  }
}

TEST_CASE("a block that its stream has passed is reused on any stream") {
  Ordered t;
  const void* freed = t.use_and_free(t.allocator.allocate_async(t.page, t.first));
  t.first.synchronize();
  CHECK(t.allocator.allocate_async(t.page, t.second).data() == freed);
}

TEST_CASE("under a quota that fits one block another stream gets it behind a fence") {
  Ordered t{1};
  for (const bool from_heap : {true, false}) {
    Buffer buffer =
        from_heap ? t.allocator.allocate_async(t.page, t.first) : t.allocator.allocate(t.page);
    Gate gate{t.first};
    const void* freed = t.use_and_free(std::move(buffer));
    const Buffer next = t.allocator.allocate_async(t.page, t.second);
    CHECK(next.data() == freed);
    CHECK(gate.is_closed());
    CHECK(t.quota.used() == t.page);

    const std::size_t before = t.checker.finished();
    write_pattern(t.second, next.data(), 4_KiB, 2);
    gate.open_after(10ms);
    t.second.synchronize();
    CHECK(t.checker.finished() == before + 1);
    CHECK(holds(t.gpu, next.data(), 4_KiB, 2));
  }
  CHECK(t.checker.mismatches() == 0);
  CHECK(t.quota.used() == 0);
}

TEST_CASE("under pressure an allocation waits for the shortfall and no more") {
  Ordered t{2};
  Buffer slow = t.allocator.allocate_async(t.page, t.second);
  Buffer quick = t.allocator.allocate_async(t.page, t.first);
  Gate slow_gate{t.second};
  t.allocator.deallocate_async(std::move(slow), t.second);
  Gate quick_gate{t.first};
  t.use_and_free(std::move(quick));

  quick_gate.open_after(10ms);
  const Buffer next = t.allocator.allocate(t.page, "another tag");
  CHECK(t.checker.finished() == 1);
  CHECK(slow_gate.is_closed());
  CHECK(t.quota.used() == 2 * t.page);
  slow_gate.open();
}

TEST_CASE("under pressure a small buffer waits for a block in a page that stays in use") {
  Ordered t{1};
  const Buffer kept = t.allocator.allocate(t.page / 2);
  Buffer buffer = t.allocator.allocate(t.page / 2);
  Gate gate{t.first};
  const void* freed = t.use_and_free(std::move(buffer));
  gate.open_after(10ms);
  const Buffer next = t.allocator.allocate(t.page / 2);
  CHECK(t.checker.finished() == 1);
  CHECK(next.data() == freed);
}

TEST_CASE("a request that pending frees cannot satisfy fails without waiting") {
  Ordered t{2};
  const Buffer kept = t.allocator.allocate(t.page);
  Buffer buffer = t.allocator.allocate(t.page);
  const Gate gate{t.first};
  t.use_and_free(std::move(buffer));
  CHECK_OUT_OF(t.allocator.allocate(2 * t.page), Resource::quota);
  CHECK(gate.is_closed());
}

TEST_CASE("a block used on a further stream is kept until that stream passes too") {
  Ordered t;
  Buffer buffer = t.allocator.allocate_async(t.page, t.first);
  upload(t.gpu, buffer.data(), 4_KiB, 1);
  const void* freed = buffer.data();
  Gate gate{t.second};
  t.checker.check(t.second, freed, 4_KiB, 1);
  t.allocator.record_use(byte_at(buffer.data(), 100), t.second);
  t.allocator.deallocate_async(std::move(buffer), t.first);

  t.first.synchronize();
  CHECK(t.allocator.trim() == 0);
  const Buffer next = t.allocator.allocate_async(t.page, t.first);
  CHECK(next.data() != freed);
  CHECK(gate.is_closed());

  gate.open();
  t.gpu.synchronize();
  CHECK(t.checker.mismatches() == 0);
  CHECK(t.allocator.trim() == t.page);
}

TEST_CASE("a stream can be destroyed with frees pending and its successors do not inherit them") {
  Ordered t{1};
  Buffer buffer = t.allocator.allocate_async(t.page, t.first);
  delay(t.first, 30ms);
  t.use_and_free(std::move(buffer));
  // Drivers mostly give the next stream the handle of the last one destroyed.
  static_cast<void>(Stream{std::move(t.first)});
  const Stream successor{t.gpu};

  const Buffer next = t.allocator.allocate_async(t.page, successor);
  write_pattern(successor, next.data(), 4_KiB, 2);
  successor.synchronize();
  CHECK(t.checker.finished() == 1);
  CHECK(t.checker.mismatches() == 0);
  CHECK(holds(t.gpu, next.data(), 4_KiB, 2));
}

TEST_CASE("any number of short-lived streams can free") {
  Ordered t{1};
  for (std::size_t i = 0; i < 150; ++i) {
    const Stream stream{t.gpu};
    Buffer buffer = t.allocator.allocate_async(t.page / 4, stream);
    write_pattern(stream, buffer.data(), 256, i);
    t.checker.check(stream, buffer.data(), 256, i);
    t.allocator.deallocate_async(std::move(buffer), stream);
  }
  t.gpu.synchronize();
  CHECK(t.checker.mismatches() == 0);
  CHECK(t.allocator.trim() == t.page);
}

TEST_CASE("the default stream orders frees like any other") {
  Ordered t;
  Buffer buffer = t.allocator.allocate_async(t.page, {});
  const void* freed = buffer.data();
  Gate gate{NativeStream{}};
  t.allocator.deallocate_async(std::move(buffer), {});
  CHECK(t.allocator.trim() == 0);
  const Buffer again = t.allocator.allocate_async(t.page, {});
  CHECK(again.data() == freed);
  gate.open();
}

TEST_CASE("an allocator that is destroyed waits for its pending frees") {
  Ordered t;
  delay(t.first, 20ms);
  t.use_and_free(t.allocator.allocate_async(t.page, t.first));
  t.allocator = VmmAllocator{t.gpu};
  CHECK(t.checker.finished() == 1);
  CHECK(t.checker.mismatches() == 0);
  CHECK(t.quota.used() == 0);
}

TEST_CASE("child: allocate behind a fault", "[.child]") {
  parent_socket();
  Ordered t{1};
  Buffer buffer = t.allocator.allocate_async(t.page, t.first);
  Gate gate{t.first};
  fault(t.first);
  t.allocator.deallocate_async(std::move(buffer), t.first);
  gate.open_after(10ms);
  CHECK_REFUSED(t.allocator.allocate(t.page, "another tag"), Cause::driver);
}

TEST_CASE("a faulted stream gives an error and not a hang") {
  require_device();
  Child child{"child: allocate behind a fault"};
  CHECK_BLANK(child.finish());
}

}  // namespace
}  // namespace vmm::test
