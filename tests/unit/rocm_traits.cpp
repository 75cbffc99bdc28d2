#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <utility>

#include "support/bytes.hpp"
#include "support/errors.hpp"
#include "support/faulty.hpp"
#include "support/work.hpp"
#include "vmm/backend/host.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

using RocmLike = Faulty<Host, true>;

TEST_CASE("where chunks must be equal they are and an unequal map is refused") {
  const Faults faults{small_machine};
  const Device<RocmLike> gpu;
  const std::size_t page = gpu.granularity();
  VmmAllocator allocator{gpu};
  const Buffer buffer = allocator.allocate(129 * page);
  CHECK(faults.live(Object::mapping) == 2);
  CHECK(allocator.stats().resident_bytes == 2 * (65 * page));

  Reservation range{gpu, 8 * page};
  const Mapping middle = range.map(4 * page, RawAllocation{gpu, page});
  for (const std::size_t offset : {0 * page, 6 * page}) {
    CHECK_REFUSED(range.map(offset, RawAllocation{gpu, 2 * page}), Cause::invalid_argument,
                  "equal");
  }
}

TEST_CASE("where streams have no ids a recycled handle waits for the old stream's frees") {
  const Faults faults{small_machine};
  const Device<RocmLike> gpu;
  VmmAllocator allocator{gpu};
  const Checker checker;
  const void* freed = nullptr;
  {
    const Stream old{gpu};
    Buffer buffer = allocator.allocate_async(1000, old);
    freed = buffer.data();
    delay(old, std::chrono::milliseconds{30});
    write_pattern(old, buffer.data(), 1000, 1);
    checker.check(old, freed, 1000, 1);
    allocator.deallocate_async(std::move(buffer), old);
  }
  const Stream recycled{gpu};
  const Buffer next = allocator.allocate_async(1000, recycled);
  REQUIRE(next.data() == freed);
  write_pattern(recycled, next.data(), 1000, 2);
  recycled.synchronize();
  CHECK(checker.finished() == 1);
  CHECK(holds(gpu, next, 2));
}

}  // namespace
}  // namespace vmm::test
