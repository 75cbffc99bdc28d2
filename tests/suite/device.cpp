#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <new>
#include <utility>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/event.hpp"
#include "vmm/host_registration.hpp"
#include "vmm/region.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a device that does not exist is refused by its number") {
  require_device();
  const int count = Device<DefaultBackend>::count();
  CHECK_REFUSED(Device<DefaultBackend>{-1}, Cause::unavailable, "device -1");
  CHECK_REFUSED(Device<DefaultBackend>{count}, Cause::unavailable, "the machine has");
}

TEST_CASE("a device opens if one is counted and otherwise says what is missing") {
  if (Device<DefaultBackend>::count() == 0) {
    CHECK_REFUSED(Device<DefaultBackend>{0}, Cause::unavailable, "there is no");
    return;
  }
  const Device<DefaultBackend> gpu{0};
  CHECK(gpu.granularity() % 4_KiB == 0);
  CHECK(gpu.memory_info().free > 0);
  CHECK(gpu.memory_info().free <= gpu.memory_info().total);
  CHECK(gpu.can_access(Device<DefaultBackend>{0}));
}

TEST_CASE("copy and fill touch exactly their bytes across chunks") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Region region{gpu, 2 * page, {.chunk_size = page}};
  region.commit();
  upload(gpu, region, 1);

  gpu.fill(byte_at(region.data(), page - 3), std::byte{7}, 5);
  gpu.copy(byte_at(region.data(), 1), byte_at(region.data(), page - 1), 2);
  gpu.copy(nullptr, nullptr, 0);
  gpu.fill(nullptr, std::byte{1}, 0);

  Bytes wanted = pattern(2 * page, 1);
  for (std::size_t i = page - 3; i < page + 2; ++i) wanted[i] = std::byte{7};
  wanted[1] = wanted[2] = std::byte{7};
  CHECK(same_bytes(download(gpu, region.data(), region.size()), wanted));
}

TEST_CASE("the tests' device work agrees with the host and notices one wrong byte") {
  const auto gpu = open_device();
  const Stream stream{gpu};
  const Checker checker;
  Region region{gpu, 1};
  region.commit();

  write_pattern(stream, region.data(), 1003, 5);
  checker.check(stream, region.data(), 1003, 5);
  stream.synchronize();
  CHECK(holds(gpu, region.data(), 1003, 5));
  CHECK(checker.mismatches() == 0);

  stream.fill(byte_at(region.data(), 1002), ~pattern(1003, 5).back(), 1);
  checker.check(stream, region.data(), 1003, 5);
  stream.synchronize();
  CHECK_FALSE(holds(gpu, region.data(), 1003, 5));
  CHECK(checker.mismatches() == 1);
  CHECK(checker.finished() == 2);
}

TEST_CASE("an event orders one stream after another") {
  const auto gpu = open_device();
  const Stream writer{gpu};
  const Stream reader{gpu};
  const Checker checker;
  Event written{gpu};
  Region region{gpu, 1};
  region.commit();
  CHECK(written.is_complete());

  Gate gate{writer};
  write_pattern(writer, region.data(), 4_KiB, 2);
  written.record(writer);
  written.block(reader);
  checker.check(reader, region.data(), 4_KiB, 2);
  CHECK_FALSE(written.is_complete());

  gate.open_after(std::chrono::milliseconds{10});
  written.synchronize();
  CHECK(written.is_complete());
  reader.synchronize();
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("a stream that was moved from refuses work") {
  const auto gpu = open_device();
  Stream first{gpu};
  const Stream second{std::move(first)};
  second.synchronize();
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_REFUSED(first.synchronize(), Cause::invalid_state, "moved from");
}

TEST_CASE("device work reaches registered host memory") {
  const auto gpu = open_device();
  const Stream stream{gpu};
  Bytes host(64_KiB);
  const HostRegistration pinned{gpu, host.data(), host.size()};
  write_pattern(stream, pinned.device_data(), pinned.size(), 3);
  stream.synchronize();
  CHECK(same_bytes(host, pattern(host.size(), 3)));

  CHECK_REFUSED((HostRegistration{gpu, nullptr, 1}), Cause::invalid_argument, "register");
  CHECK_REFUSED((HostRegistration{gpu, host.data(), 0}), Cause::invalid_argument, "register");
}

}  // namespace
}  // namespace vmm::test
