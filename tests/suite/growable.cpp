#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <utility>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a growable buffer grows and shrinks in place") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  GrowableBuffer kv = allocator.allocate_growable(16_GiB, "kv");
  const void* data = kv.data();
  CHECK(allocator.stats() == Stats{.live_buffers = 1, .reserved_bytes = 16_GiB});

  kv.resize(1000);
  upload(gpu, kv, 1);
  kv.resize(2 * page + 1);
  CHECK(allocator.stats().live_bytes == 3 * page);
  CHECK(holds(gpu, kv.data(), 1000, 1));

  upload(gpu, kv.data(), page + 1, 2);
  kv.resize(page + 1);
  CHECK(allocator.stats().resident_bytes == 2 * page);
  CHECK(holds(gpu, kv, 2));
  CHECK(kv.data() == data);

  kv = {};
  CHECK(allocator.stats() == Stats{});
}

TEST_CASE("any pages of a growable buffer can be committed and decommitted") {
  const auto gpu = open_device();
  const std::size_t page = 2 * gpu.granularity();
  VmmAllocator allocator{gpu};
  GrowableBuffer kv = allocator.allocate_growable(100 * page - 1, "kv", {.page_size = page});
  CHECK(kv.capacity() == 100 * page);
  kv.commit(50 * page - 1, 2);
  kv.commit(99 * page, page);
  upload(gpu, byte_at(kv.data(), 50 * page), 4_KiB, 1);
  kv.decommit(0, 50 * page);

  CHECK(kv.committed_bytes() == 2 * page);
  CHECK(kv.is_committed(50 * page, page));
  CHECK_FALSE(kv.is_committed(49 * page, page + 1));
  CHECK(holds(gpu, byte_at(kv.data(), 50 * page), 4_KiB, 1));
  CHECK(allocator.stats().live_bytes == 2 * page);
  CHECK(allocator.find(byte_at(kv.data(), 99 * page)).value().data == kv.data());
}

TEST_CASE("a growable buffer refuses bad requests and changes nothing") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu, {.quota = Quota{2 * page}}};
  GrowableBuffer kv = allocator.allocate_growable(4 * page, "kv");
  GrowableBuffer other = allocator.allocate_growable(4 * page, "other");
  kv.resize(page);
  const Stats before = allocator.stats();

  CHECK_REFUSED(kv.resize(4 * page + 1), Cause::invalid_argument, "outside");
  CHECK_REFUSED(kv.commit(unlimited, 2), Cause::invalid_argument, "outside");
  CHECK_REFUSED(kv.decommit(0, 4_KiB), Cause::invalid_argument, "not aligned");
  CHECK_OUT_OF(kv.resize(3 * page), Resource::quota);
  CHECK_REFUSED(other.alias(0, kv, 0, page), Cause::invalid_argument, "one tag");
  CHECK_REFUSED(kv.alias(0, kv, page, page), Cause::invalid_argument, "not committed");
  CHECK_REFUSED(kv.alias(0, {}, 0, page), Cause::invalid_state, "empty");
  CHECK_REFUSED(allocator.allocate_growable(page, "kv", {.page_size = 4_KiB}),
                Cause::invalid_argument, "page_size");
  CHECK(kv.size() == page);
  CHECK(allocator.stats() == before);
}

TEST_CASE("growing takes cached memory when the quota is full") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu, {.quota = Quota{2 * page}}};
  const Stream stream{gpu};
  GrowableBuffer kv = allocator.allocate_growable(4 * page, "kv");
  allocator.deallocate_async(allocator.allocate_async(2 * page, stream), stream);
  kv.resize(2 * page);
  CHECK(allocator.stats().cached_bytes == 0);
}

TEST_CASE("growing does not wait for running work and shrinking does") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  const Checker checker;
  GrowableBuffer kv = allocator.allocate_growable(4 * page);
  Gate gate{stream};
  kv.resize(page);
  CHECK(gate.is_closed());

  write_pattern(stream, kv.data(), 4_KiB, 1);
  checker.check(stream, kv.data(), 4_KiB, 1);
  gate.open_after(std::chrono::milliseconds{10});
  kv.resize(0);
  CHECK(checker.finished() == 1);
  CHECK(kv.committed_bytes() == 0);
}

TEST_CASE("a graph sees whichever pages its slice points at") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  GrowableBuffer pool = allocator.allocate_growable(2 * page);
  GrowableBuffer slice = allocator.allocate_growable(page);
  pool.resize(2 * page);
  gpu.fill(pool.data(), std::byte{0}, pool.size());
  slice.alias(0, pool, 0, page);
  const Replay replay = capture(stream, [&] {
    delay(stream, std::chrono::milliseconds{10});
    write_pattern(stream, slice.data(), 4_KiB, 1);
  });

  replay(stream);
  slice.alias(0, pool, page, page);
  CHECK(holds(gpu, pool.data(), 4_KiB, 1));
  CHECK(is_filled(gpu, slice.data(), 4_KiB, std::byte{0}));
  replay(stream);
  stream.synchronize();
  CHECK(holds(gpu, byte_at(pool.data(), page), 4_KiB, 1));
  CHECK(allocator.stats().resident_bytes == 2 * page);
}

TEST_CASE("a growable buffer freed on a stream counts only its committed pages as cache") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  Gate gate{stream};
  for (const std::size_t pages : {1UL, 0UL, 2UL, 0UL}) {
    GrowableBuffer kv = allocator.allocate_growable(100 * page);
    kv.resize(pages * page);
    allocator.deallocate_async(std::move(kv).into_buffer(), stream);
  }
  CHECK(allocator.stats().cached_bytes == 3 * page);
  CHECK(allocator.stats().pending_bytes == 3 * page);
  gate.open();
  stream.synchronize();
  CHECK(allocator.trim() == 3 * page);
  CHECK(allocator.stats() == Stats{});
}

}  // namespace
}  // namespace vmm::test
