#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

TEST_CASE("buffers of any size are aligned and do not overlap") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  std::vector<Buffer> buffers;
  for (const std::size_t size : {1UL, 255UL, 256UL, 257UL, page - 1, page, page + 1}) {
    buffers.push_back(allocator.allocate(size));
    buffers.push_back(allocator.allocate_async(size, stream));
    CHECK(buffers.back().size() == size);
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) upload(gpu, buffers[i], i);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    CHECK(reinterpret_cast<std::uintptr_t>(buffers[i].data()) % 256 == 0);
    CHECK(holds(gpu, buffers[i], i));
  }
  buffers.clear();
  CHECK(allocator.stats() == Stats{});
}

TEST_CASE("a buffer of several chunks is one run of memory") {
  const auto gpu = open_device();
  const std::size_t chunk = 128 * gpu.granularity();
  VmmAllocator allocator{gpu};
  const Buffer buffer = allocator.allocate(chunk + 4_KiB);
  upload(gpu, byte_at(buffer.data(), chunk - 4_KiB), 8_KiB, 1);
  CHECK(holds(gpu, byte_at(buffer.data(), chunk - 4_KiB), 8_KiB, 1));
  CHECK(allocator.stats().resident_bytes <= chunk + 2 * gpu.granularity());
}

TEST_CASE("zero bytes give an empty buffer and freeing one does nothing") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  CHECK(allocator.allocate(0).data() == nullptr);
  CHECK_FALSE(allocator.allocate_async(0, stream));
  CHECK(allocator.allocate_growable(0).capacity() == 0);
  allocator.deallocate(nullptr);
  allocator.deallocate_async(nullptr, stream);
  allocator.deallocate_async(Buffer{}, stream);
  CHECK(allocator.stats() == Stats{});
}

TEST_CASE("an impossible size says what ran out and changes nothing") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  for (const std::size_t size : {unlimited, unlimited - 254, 524'288_TiB}) {
    CHECK_OUT_OF(allocator.allocate(size, "kv"), Resource::address_space, "tag \"kv\"");
    CHECK_OUT_OF(allocator.allocate_async(size, stream), Resource::address_space);
    CHECK_OUT_OF(allocator.allocate_growable(size), Resource::address_space);
  }
  const std::size_t too_much = gpu.memory_info().total + 1_GiB;
  CHECK_OUT_OF(allocator.allocate(too_much), Resource::device, "asked for");
  CHECK_THROWS_AS(allocator.allocate_async(too_much, stream), std::bad_alloc);
  CHECK(allocator.stats() == Stats{});
}

TEST_CASE("small buffers share pages within a tag but never across tags") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  std::vector<Buffer> buffers(64);
  for (Buffer& buffer : buffers) buffer = allocator.allocate(page / 64, "a");
  const Buffer other = allocator.allocate(1, "b");
  CHECK(allocator.stats("a").resident_bytes == page);
  CHECK(allocator.stats("b").resident_bytes == page);
  buffers.clear();
  CHECK(allocator.stats("a") == Stats{});
}

TEST_CASE("the counters are exact for each tag and for all") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Buffer large = allocator.allocate(page + 1, "weights");
  const Buffer small = allocator.allocate(1000, "scratch");
  const Buffer plain = allocator.allocate(page);

  CHECK(allocator.stats("weights") == Stats{.live_buffers = 1,
                                            .live_bytes = page + 1,
                                            .resident_bytes = 2 * page,
                                            .reserved_bytes = 2 * page});
  CHECK(allocator.stats("scratch").live_bytes == 1000);
  CHECK(allocator.stats("scratch").cached_bytes == page - 1024);
  CHECK(allocator.stats({"weights", "scratch", "weights"}).live_buffers == 2);
  CHECK(allocator.stats(default_tag).live_bytes == page);
  CHECK(allocator.stats("unused") == Stats{});
  CHECK(allocator.stats().resident_bytes == 4 * page);
}

TEST_CASE("a buffer is found from any of its bytes and freed by its address alone") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Buffer neighbour = allocator.allocate(256, "t");
  for (const std::size_t size : {1000UL, gpu.granularity() + 1}) {
    void* data = allocator.allocate(size, "t").release();
    const auto info = allocator.find(byte_at(data, size - 1));
    REQUIRE(info);
    CHECK(info->data == data);
    CHECK(info->size == size);
    CHECK(info->tag == "t");
    CHECK_FALSE(allocator.find(byte_at(data, size)));
    allocator.deallocate(data);
    CHECK_FALSE(allocator.find(data));
  }
  CHECK_FALSE(allocator.find(nullptr));
}

TEST_CASE("a foreign pointer or a second free is refused and changes nothing") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  VmmAllocator other{gpu};
  const Stream stream{gpu};
  const Buffer kept = allocator.allocate(1000);
  const Buffer foreign = other.allocate(1000);
  void* freed = allocator.allocate(1000).release();
  allocator.deallocate(freed);
  const Stats before = allocator.stats();

  int on_stack = 0;
  for (void* bad : {freed, foreign.data(), static_cast<void*>(&on_stack)}) {
    CHECK_REFUSED(allocator.deallocate(bad), Cause::invalid_argument, "not a live buffer");
    CHECK_REFUSED(allocator.deallocate_async(bad, stream), Cause::invalid_argument, "not a live");
    CHECK_REFUSED(allocator.record_use(bad, stream), Cause::invalid_argument, "not in a live");
  }
  CHECK_REFUSED(allocator.deallocate(byte_at(kept.data(), 256)), Cause::invalid_argument, "inside");
  CHECK(allocator.stats() == before);
}

TEST_CASE("a buffer freed behind its owner's back does not take a later one with it") {
  const Reports reports;
  const auto gpu = open_device(reports.options());
  VmmAllocator allocator{gpu};
  const Buffer neighbour = allocator.allocate(256);
  Buffer stale = allocator.allocate(256);
  allocator.deallocate(stale.data());
  const Buffer later = allocator.allocate(256);
  REQUIRE(later.data() == stale.data());

  stale.reset();
  CHECK(allocator.find(later.data()));
  CHECK(reports.messages().size() == 1);
}

TEST_CASE("a free waits for work that is still writing the buffer") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  for (const std::size_t size : {4_KiB, gpu.granularity()}) {
    const Checker checker;
    Buffer buffer = allocator.allocate(size);
    delay(stream, std::chrono::milliseconds{30});
    write_pattern(stream, buffer.data(), size, 1);
    checker.check(stream, buffer.data(), size, 1);
    buffer.reset();
    CHECK(checker.finished() == 1);
    CHECK(checker.mismatches() == 0);
    CHECK(allocator.stats() == Stats{});
  }
}

}  // namespace
}  // namespace vmm::test
