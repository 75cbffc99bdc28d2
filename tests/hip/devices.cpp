// Several devices, and the caller's state.

#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/hip/runtime.hpp"
#include "support/work.hpp"
#include "vmm/host_registration.hpp"
#include "vmm/pausable_arena.hpp"

namespace vmm::test {
namespace {

/// Device 1, if it can reach device 0.
Device<Hip> open_peer() {
  if (Device<Hip>::count() < 2 || !Device<Hip>{1}.can_access(Device<Hip>{0})) {
    SKIP("it needs two devices that are peers");
  }
  return Device<Hip>{1};
}

int current_device() {
  int device = -1;
  expect_hip(hipGetDevice(&device), "hipGetDevice");
  return device;
}

/// Calls of most kinds, some of which meet failures that the library handles.
void use_the_library(const Device<Hip>& gpu) {
  PausableArena arena{gpu};
  const Stream stream{gpu};
  const Buffer buffer = arena.allocate(3_MiB, "weights");
  upload(gpu, buffer, 1);
  arena.deallocate_async(arena.allocate_async(1000, stream), stream);
  arena.pause();
  arena.resume();
  CHECK(holds(gpu, buffer, 1));
}

TEST_CASE("memory is made on the device that was asked for and not on the current one") {
  require_stand_in();
  const Device<Hip> current{0};
  const Device<Hip> other{2};
  const std::size_t before = current.memory_info().free;
  const RawAllocation memory{other, 4_MiB};
  CHECK(other.memory_info().free == stand_in::device_bytes - 4_MiB);
  CHECK(current.memory_info().free == before);
}

TEST_CASE("the current device is left alone by calls that work and calls that fail") {
  const Device<Hip> peer = open_peer();
  use_the_library(peer);
  CHECK(current_device() == 0);
  CHECK_OUT_OF((Reservation{peer, 524'288_TiB}), Resource::address_space);
  CHECK(current_device() == 0);

  expect_hip(hipSetDevice(1), "hipSetDevice");
  use_the_library(Device<Hip>{0});
  CHECK(current_device() == 1);
  expect_hip(hipSetDevice(0), "hipSetDevice");
}

TEST_CASE("a failure in the library leaves no last error and no other capture mode behind") {
  const auto gpu = open_device();
  static_cast<void>(hipGetLastError());
  CHECK_OUT_OF((Reservation{gpu, 524'288_TiB}), Resource::address_space);
  CHECK(hipGetLastError() == hipSuccess);

  hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
  expect_hip(hipThreadExchangeStreamCaptureMode(&mode), "hipThreadExchangeStreamCaptureMode");
  CHECK(mode == hipStreamCaptureModeGlobal);
}

TEST_CASE("the caller's last error outlasts the library's calls") {
  require_device();
  if (rocm_version() < 700) SKIP("before 7.0 every call overwrites it");
  REQUIRE(hipSetDevice(-1) == hipErrorInvalidDevice);
  use_the_library(Device<Hip>{0});
  CHECK(hipGetLastError() == hipErrorInvalidDevice);
}

TEST_CASE("a blocking stream's capture outlasts a copy and the pinning of memory") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Buffer buffer = allocator.allocate(4_KiB);
  Bytes host(64_KiB);
  hipStream_t stream = nullptr;
  expect_hip(hipStreamCreate(&stream), "hipStreamCreate");
  const Replay replay = capture(stream, [&] {
    write_pattern(stream, buffer.data(), buffer.size(), 1);
    upload(gpu, buffer, 2);
    const HostRegistration pinned{gpu, host.data(), host.size()};
  });
  CHECK(holds(gpu, buffer, 2));
  replay(stream);
  CHECK(holds(gpu, buffer, 1));
  expect_hip(hipStreamDestroy(stream), "hipStreamDestroy");
}

TEST_CASE("a peer keeps its rights through a pause and growth") {
  const Device<Hip> peer = open_peer();
  const Device<Hip> owner{0};
  PausableArena arena{owner};
  const Buffer buffer = arena.allocate(3_MiB, "shared");
  GrowableBuffer growable = arena.allocate_growable(8_MiB, "shared");
  upload(owner, buffer, 1);
  CHECK_REFUSED(holds(peer, buffer, 1), Cause::invalid_argument, "readable");

  arena.set_access("shared", peer, Access::read);
  arena.pause();
  arena.resume();
  growable.resize(3_MiB);
  upload(owner, growable, 2);
  CHECK(holds(peer, buffer, 1));
  CHECK(holds(peer, growable, 2));
  CHECK_REFUSED(upload(peer, buffer, 3), Cause::invalid_argument, "writable");
}

TEST_CASE("a pause waits for the work of a peer") {
  require_stand_in();
  const Device<Hip> peer{1};
  PausableArena arena{Device<Hip>{0}};
  arena.set_access("shared", peer, Access::read_write);
  const Buffer buffer = arena.allocate(2_MiB, "shared");
  const Stream stream{peer};
  delay(stream, std::chrono::milliseconds{50});
  stream.fill(buffer.data(), std::byte{5}, buffer.size());
  arena.pause();
  arena.resume();
  CHECK(is_filled(peer, buffer.data(), buffer.size(), std::byte{5}));
}

TEST_CASE("a device that is no peer is refused access") {
  require_stand_in();
  VmmAllocator allocator{Device<Hip>{0}};
  const Buffer buffer = allocator.allocate(1, "shared");
  CHECK_REFUSED(allocator.set_access("shared", Device<Hip>{2}, Access::read), Cause::unavailable,
                "cannot reach");
}

}  // namespace
}  // namespace vmm::test
