#include <catch2/catch_test_macros.hpp>
#include <cstddef>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/faulty.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

TEST_CASE("the real driver is left clean whichever call of an allocation or a commit fails") {
  require_device();
  sweep({}, [](Trial& trial) {
    const Device<Faulty<DefaultBackend>> gpu;
    const std::size_t page = gpu.granularity();
    const Quota quota;
    VmmAllocator allocator{gpu, {.quota = quota}};
    Buffer buffer;
    GrowableBuffer<Faulty<DefaultBackend>> growable;
    const auto finish = [&] {
      if (!buffer) buffer = allocator.allocate(page);
      if (growable.capacity() == 0) growable = allocator.allocate_growable(5 * page);
      growable.resize(5 * page);
    };
    if (!trial.attempt(finish)) {
      CHECK(quota.used() == buffer.size());
      CHECK(trial.faults.bytes(Object::handle) == buffer.size());
      CHECK(growable.committed_bytes() == 0);
      finish();
    }
    upload(gpu, byte_at(growable.data(), 2 * page - 4_KiB), 8_KiB, 1);
    CHECK(holds(gpu, byte_at(growable.data(), 2 * page - 4_KiB), 8_KiB, 1));
    CHECK(allocator.stats().resident_bytes == 6 * page);
  });
}

}  // namespace
}  // namespace vmm::test
