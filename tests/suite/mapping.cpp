#include <fcntl.h>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/reservation.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

TEST_CASE("allocations and reservations are rounded to pages and zero gives nothing") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  CHECK(RawAllocation{gpu, 1}.size() == page);
  CHECK(RawAllocation{gpu, page + 1}.size() == 2 * page);
  CHECK(RawAllocation{gpu, 0}.size() == 0);
  CHECK(Reservation{gpu, page + 1}.size() == 2 * page);
  CHECK(Reservation{gpu, 0}.data() == nullptr);

  CHECK_OUT_OF((RawAllocation{gpu, unlimited}), Resource::address_space, "overflows");
  CHECK_OUT_OF((Reservation{gpu, unlimited - 1}), Resource::address_space, "overflows");
}

TEST_CASE("addresses that cannot be reserved are not blamed on device memory") {
  const auto gpu = open_device();
  CHECK_OUT_OF((Reservation{gpu, 524'288_TiB}), Resource::address_space, "address space");
}

TEST_CASE("one allocation shows the same bytes at two addresses and keeps them unmapped") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const RawAllocation memory{gpu, page};
  Reservation range{gpu, 4 * page};
  Mapping first = range.map(0, memory);
  Mapping second = range.map(2 * page, memory);
  CHECK(second.data() == byte_at(range.data(), 2 * page));
  upload(gpu, first, 1);
  CHECK(holds(gpu, second, 1));

  first.unmap();
  second = {};
  CHECK_FALSE(first);
  CHECK(holds(gpu, range.map(2 * page, memory), 1));
}

TEST_CASE("a misplaced map is refused and changes nothing") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const RawAllocation memory{gpu, 2 * page};
  Reservation range{gpu, 6 * page};
  const Mapping middle = range.map(2 * page, memory);
  upload(gpu, middle.data(), 4_KiB, 1);

  CHECK_REFUSED(range.map(4_KiB, memory), Cause::invalid_argument, "not aligned");
  for (const std::size_t offset : {page, 2 * page, 3 * page}) {
    CHECK_REFUSED(range.map(offset, memory), Cause::invalid_argument, "overlaps");
  }
  CHECK_REFUSED(range.map(5 * page, memory), Cause::invalid_argument, "outside");
  CHECK_REFUSED(range.map(0 - page, memory), Cause::invalid_argument, "outside");
  CHECK_REFUSED(range.map(0, {}), Cause::invalid_argument, "empty");
  CHECK_REFUSED(Reservation<DefaultBackend>{}.map(0, memory), Cause::invalid_argument, "empty");
  CHECK_REFUSED(Mapping<DefaultBackend>{}.set_access(gpu, Access::read), Cause::invalid_state);

  CHECK(holds(gpu, middle.data(), 4_KiB, 1));
  CHECK(range.map(0, memory));
  CHECK(range.map(4 * page, memory));
}

TEST_CASE("read-only memory can be read but not filled") {
  const auto gpu = open_device();
  Reservation range{gpu, 1};
  Mapping mapping = range.map(0, RawAllocation{gpu, 1});
  upload(gpu, mapping.data(), 4_KiB, 1);

  mapping.set_access(gpu, Access::read);
  CHECK_THROWS_AS(gpu.fill(mapping.data(), std::byte{0}, 4_KiB), Error);
  CHECK(holds(gpu, mapping.data(), 4_KiB, 1));

  mapping.set_access(gpu, Access::read_write);
  upload(gpu, mapping.data(), 4_KiB, 2);
  CHECK(holds(gpu, mapping.data(), 4_KiB, 2));
}

TEST_CASE("a mapping is not unmapped under running work") {
  const auto gpu = open_device();
  const Stream stream{gpu};
  const RawAllocation memory{gpu, 1};
  Reservation range{gpu, 1};
  {
    const Mapping mapping = range.map(0, memory);
    delay(stream, std::chrono::milliseconds{30});
    write_pattern(stream, mapping.data(), mapping.size(), 4);
  }
  CHECK(holds(gpu, range.map(0, memory), 4));
}

TEST_CASE("only shareable memory has a descriptor and it leads to the same bytes") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  CHECK_REFUSED(RawAllocation(gpu, page).to_descriptor(), Cause::invalid_state, "shareable");

  const RawAllocation memory{gpu, page, {.shareable = true}};
  const detail::FileDescriptor fd{memory.to_descriptor(), "export"};
  CHECK((::fcntl(fd.get(), F_GETFD) & FD_CLOEXEC) != 0);

  using Raw = RawAllocation<DefaultBackend>;
  Reservation range{gpu, 2 * page};
  upload(gpu, range.map(0, memory), 1);
  CHECK(holds(gpu, range.map(page, Raw::from_descriptor(gpu, fd.get(), page)), 1));
  CHECK_REFUSED(Raw::from_descriptor(gpu, -1, page), Cause::invalid_argument, "descriptor");
  CHECK_REFUSED(Raw::from_descriptor(gpu, fd.get(), 1), Cause::invalid_argument, "not aligned");
}

}  // namespace
}  // namespace vmm::test
