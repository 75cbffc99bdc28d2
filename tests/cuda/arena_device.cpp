// What only a real GPU can show.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <fstream>
#include <string>
#include <vector>

#include "suite/arena_rig.hpp"
#include "support/child.hpp"
#include "vmm/detail/os/host_pages.hpp"

namespace vmm::test {
namespace {

/// All device memory that can be had.
std::vector<RawAllocation<DefaultBackend>> take_all_memory(const Device<DefaultBackend>& gpu) {
  std::vector<RawAllocation<DefaultBackend>> taken;
  for (std::size_t size = 4_GiB; size >= gpu.granularity();) {
    try {
      taken.emplace_back(gpu, size);
    } catch (const OutOfMemory&) {
      size /= 2;
    }
  }
  return taken;
}

TEST_CASE("others can take a GPU's paused memory and the resume waits for its return") {
  RealRig rig;
  const Buffer buffer = rig.arena.allocate(1_GiB, "a");
  rig.arena.mark(byte_at(buffer.data(), 1_MiB), 1_GiB - 1_MiB, Mark::skip);
  upload(rig.gpu, buffer.data(), 1_MiB, 1);
  const std::size_t free = rig.gpu.memory_info().free;
  rig.arena.pause();
  CHECK(rig.gpu.memory_info().free >= free + 1_GiB - 32_MiB);
  {
    const auto taken = take_all_memory(rig.gpu);
    CHECK_OUT_OF(rig.arena.resume(), Resource::device);
    CHECK(rig.arena.is_paused("a"));
  }
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer.data(), 1_MiB, 1));
}

TEST_CASE("reserved addresses are too high to be taken for two small integers") {
  const RealRig rig;
  for (const std::size_t size : {2_MiB, 20_MiB, 1_GiB, 64_GiB, 4096_GiB}) {
    CAPTURE(size);
    const Reservation first{rig.gpu, size};
    const Reservation second{rig.gpu, size};
    CHECK(std::min(detail::address_of(first.data()), detail::address_of(second.data())) >> 40U !=
          0);
  }
}

TEST_CASE("the driver takes the address hint of a reservation without reading the memory map") {
  const RealRig rig;
  const auto reads = [] {
    std::ifstream counters{"/proc/thread-self/io"};
    std::string name;
    std::size_t value = 0;
    while (counters >> name >> value && name != "syscr:") {
    }
    return value;
  };
  if (reads() == 0) SKIP("the kernel does not count the reads of a thread");
  constexpr std::size_t size = 66_MiB;
  constexpr std::size_t count = 32;
  std::vector<detail::HostPages> neighbours;
  neighbours.reserve(count);
  for (std::size_t i = 0; i < count; ++i) neighbours.emplace_back(size + 16_MiB);
  // These holes fit a reservation, but not the range that the driver rounds it up to.
  for (detail::HostPages& pages : neighbours) static_cast<void>(pages.take_front(size + 8_MiB));

  std::vector<Reservation<Cuda>> reservations;
  reservations.reserve(count);
  const std::size_t before = reads();
  for (std::size_t i = 0; i < count; ++i) reservations.emplace_back(rig.gpu, size);
  CHECK(reads() - before < count / 2);
}

TEST_CASE("a first pause packs and digests although the GPU's memory is full") {
  RealRig rig;
  rig.arena.configure("w", {.detect_changes = true, .pack = true, .verify = true});
  const Bytes bytes = weight_bytes(8_MiB, 1);
  const Buffer buffer = rig.filled(bytes, "w");
  {
    const auto taken = take_all_memory(rig.gpu);
    CHECK(rig.arena.pause().saved_bytes <= bytes.size() * 3 / 4);
  }
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));
}

TEST_CASE("options that need kernels are refused by an arena that has none") {
  PausableArena arena{open_device()};
  CHECK_REFUSED(arena.configure("w", {.pack = true}), Cause::unavailable, "gpu_kernels()");
}

TEST_CASE("child: write to a frozen tag from a kernel", "[.child]") {
  parent_socket();
  RealRig rig;
  rig.arena.configure("w", {.contents = Contents::frozen});
  const Buffer buffer = rig.filled(1000, "w", 1);
  const Stream stream{rig.gpu};
  rig.arena.pause();
  rig.arena.resume();
  write_pattern(stream, buffer.data(), buffer.size(), 2);
  CHECK_THROWS_AS(stream.synchronize(), Error);
  CHECK(rig.has_saved(buffer, 1));
}

TEST_CASE("a kernel that writes to a frozen tag faults and the backup is unharmed") {
  require_device();
  CHECK_BLANK(Child{"child: write to a frozen tag from a kernel"}.finish());
}

}  // namespace
}  // namespace vmm::test
