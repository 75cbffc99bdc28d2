// Calls that some ROCm version lies about, refuses wrongly, or crashes in.

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/hip/runtime.hpp"
#include "vmm/pausable_arena.hpp"

namespace vmm::test {
namespace {

TEST_CASE("pages are 2 MiB even where the runtime recommends 4 KiB") {
  const auto gpu = open_device();
  CHECK(gpu.granularity() % 2_MiB == 0);
}

TEST_CASE("a map that fails is caught even if it reports success") {
  stand_in::Controls& controls = require_stand_in();
  const Reports reports;
  const auto gpu = open_device(reports.options());
  const std::size_t page = gpu.granularity();
  const std::size_t before = gpu.memory_info().free;
  const Cause cause = rocm_version() < 714 ? Cause::driver : Cause::out_of_memory;
  for (int nth = 1; nth <= 3; ++nth) {
    Region region{gpu, 3 * page, {.chunk_size = page}};
    controls.failing_map = nth;
    CHECK_REFUSED(region.commit(), cause, "hipMemMap");
    CHECK(region.committed_bytes() == 0);
    region.commit();
    gpu.fill(region.data(), std::byte{1}, region.size());
  }
  CHECK(gpu.memory_info().free == before);
  CHECK(reports.messages().empty());
}

TEST_CASE("a map that fails right after a mapped chunk is not taken for mapped") {
  stand_in::Controls& controls = require_stand_in();
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Reservation range{gpu, 2 * page};
  const RawAllocation memory{gpu, page};
  const Mapping first = range.map(0, memory);
  controls.failing_map = 1;
  CHECK_REFUSED(range.map(page, memory, Access::none),
                rocm_version() < 714 ? Cause::driver : Cause::out_of_memory, "hipMemMap");
}

TEST_CASE("a copy or fill that runs into the hole right after a mapped chunk is refused") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Reservation range{gpu, 2 * page};
  const Mapping first = range.map(0, RawAllocation{gpu, page});
  std::byte byte{};
  CHECK_REFUSED(gpu.copy(&byte, byte_at(range.data(), page), 1), Cause::invalid_argument,
                "readable");
  CHECK_REFUSED(gpu.fill(range.data(), byte, page + 1), Cause::invalid_argument, "writable");
}

TEST_CASE("a resume whose map silently fails keeps the backup") {
  stand_in::Controls& controls = require_stand_in();
  const auto gpu = open_device();
  PausableArena arena{gpu};
  const Buffer buffer = arena.allocate(3_MiB, "weights");
  upload(gpu, buffer, 1);
  arena.pause();
  controls.failing_map = 1;
  CHECK_THROWS_AS(arena.resume(), Error);
  CHECK(arena.is_paused("weights"));
  arena.resume();
  CHECK(holds(gpu, buffer, 1));
}

TEST_CASE("a buffer that is no multiple of the largest chunk gets access and is unmapped") {
  const Reports reports;
  const auto gpu = open_device(reports.options());
  PausableArena arena{gpu};
  arena.configure("kv", {.contents = Contents::discard});
  for (const std::size_t size : {258_MiB, 514_MiB, 1_GiB + 1}) {
    const Buffer buffer = arena.allocate(size, "kv");
    arena.pause();
    arena.resume();
    upload(gpu, byte_at(buffer.data(), size - 4_KiB), 4_KiB, 1);
    CHECK(holds(gpu, byte_at(buffer.data(), size - 4_KiB), 4_KiB, 1));
  }
  CHECK(reports.messages().empty());
}

TEST_CASE("unequal mappings are refused on every version before the runtime sees them") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Reservation range{gpu, 3 * page};
  const Mapping first = range.map(0, RawAllocation{gpu, 2 * page});
  CHECK_REFUSED(range.map(2 * page, RawAllocation{gpu, page}), Cause::invalid_argument, "equal");
}

TEST_CASE("a copy or fill that would fault is refused and the device goes on") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Reservation range{gpu, 3 * page};
  const Mapping first = range.map(0, RawAllocation{gpu, page});
  const Mapping last = range.map(2 * page, RawAllocation{gpu, page}, Access::read);
  std::array<std::byte, 2> host{};

  const auto at = [&](std::size_t offset) { return byte_at(range.data(), offset); };
  CHECK_REFUSED(gpu.copy(host.data(), at(page), 1), Cause::invalid_argument, "readable");
  CHECK_REFUSED(gpu.copy(host.data(), at(page - 1), 2), Cause::invalid_argument, "readable");
  CHECK_REFUSED(gpu.copy(at(2 * page), host.data(), 1), Cause::invalid_argument, "writable");
  CHECK_REFUSED(gpu.fill(at(0), std::byte{0}, 3 * page), Cause::invalid_argument, "writable");
  gpu.copy(at(page - 2), at(3 * page - 2), 2);
}

TEST_CASE("memory from hipMalloc can be copied and filled") {
  const auto gpu = open_device();
  void* data = nullptr;
  expect_hip(hipMalloc(&data, 4_KiB), "hipMalloc");
  upload(gpu, data, 4_KiB, 1);
  CHECK(holds(gpu, data, 4_KiB, 1));
  gpu.fill(data, std::byte{2}, 4_KiB);
  CHECK(is_filled(gpu, data, 4_KiB, std::byte{2}));
  expect_hip(hipFree(data), "hipFree");
}

TEST_CASE("memory that cannot be pinned is named as host memory on every version") {
  stand_in::Controls& controls = require_stand_in();
  const auto gpu = open_device();
  PausableArena arena{gpu};
  const Buffer buffer = arena.allocate(3_MiB, "weights");
  upload(gpu, buffer, 1);
  controls.failing_registration = 1;
  CHECK_OUT_OF(arena.pause(), Resource::host, "hipHostRegister");
  CHECK(holds(gpu, buffer, 1));
}

}  // namespace
}  // namespace vmm::test
