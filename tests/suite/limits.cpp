#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <utility>
#include <vector>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

TEST_CASE("allocators that share a quota are refused together and told the sizes") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const Quota quota{3 * page};
  VmmAllocator one{gpu, {.quota = quota}};
  VmmAllocator two{gpu, {.quota = quota}};
  Buffer taken = one.allocate(2 * page);
  try {
    static_cast<void>(two.allocate(2 * page));
    FAIL("the quota was exceeded");
  } catch (const OutOfMemory& error) {
    CHECK(error.resource() == Resource::quota);
    CHECK(error.requested() == 2 * page);
    CHECK(error.available() == page);
  }
  CHECK(two.stats() == Stats{});
  taken.reset();
  CHECK(two.allocate(3 * page));
}

TEST_CASE("a tag's limit binds that tag alone and takes only that tag's cache") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  allocator.set_limit("kv", 2 * page);
  allocator.deallocate_async(allocator.allocate_async(3 * page, stream, "a"), stream);
  allocator.deallocate_async(allocator.allocate_async(page, stream, "kv"), stream);
  stream.synchronize();

  const Buffer kv = allocator.allocate(2 * page, "kv");
  CHECK_OUT_OF(allocator.allocate(1, "kv"), Resource::quota, "the limit on tag \"kv\"");
  CHECK(allocator.stats("a").cached_bytes == 3 * page);
}

TEST_CASE("a limit can be lowered and raised while buffers live") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const Quota quota{2 * page};
  VmmAllocator allocator{gpu, {.quota = quota}};
  const Buffer kept = allocator.allocate(2 * page);
  upload(gpu, kept.data(), 4_KiB, 1);

  quota.set_limit(page);
  CHECK(quota.available() == 0);
  CHECK_OUT_OF(allocator.allocate(1), Resource::quota);
  CHECK(holds(gpu, kept.data(), 4_KiB, 1));
  quota.set_limit(3 * page);
  CHECK(allocator.allocate(page));
}

TEST_CASE("a margin keeps device memory free") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu, {.margin = gpu.memory_info().total}};
  CHECK_OUT_OF(allocator.allocate(1), Resource::device, "margin");
  allocator.set_margin(1_MiB);
  CHECK(allocator.allocate(1));
}

TEST_CASE("free pages between live buffers are not stranded") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const Quota quota{8 * page};
  VmmAllocator allocator{gpu, {.quota = quota}};
  const Stream stream{gpu};
  std::vector<Buffer> buffers(8);
  for (Buffer& buffer : buffers) buffer = allocator.allocate_async(page, stream);
  for (std::size_t i = 0; i < 8; i += 2) {
    upload(gpu, buffers[i].data(), 4_KiB, i);
    allocator.deallocate_async(std::move(buffers[i + 1]), stream);
  }

  const Buffer large = allocator.allocate_async(4 * page, stream);
  CHECK(quota.used() == 8 * page);
  gpu.fill(large.data(), std::byte{0}, large.size());
  for (std::size_t i = 0; i < 8; i += 2) CHECK(holds(gpu, buffers[i].data(), 4_KiB, i));
}

TEST_CASE("trim and the cap on cached bytes leave what they are told to") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  const auto cache = [&](std::size_t pages) {
    allocator.deallocate_async(allocator.allocate_async(pages * page, stream), stream);
    stream.synchronize();
  };
  cache(6);
  CHECK(allocator.trim(4 * page) == 2 * page);
  CHECK(allocator.stats().cached_bytes == 4 * page);
  allocator.set_max_cached_bytes(2 * page);
  CHECK(allocator.stats().resident_bytes == 2 * page);

  Buffer small = allocator.allocate(page, "other");
  cache(5);
  small.reset();
  CHECK(allocator.stats().resident_bytes == 2 * page);
}

}  // namespace
}  // namespace vmm::test
