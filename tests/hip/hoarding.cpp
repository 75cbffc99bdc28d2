// ROCm 7.2 keeps released memory for as long as its addresses stay reserved.

#include <sys/mman.h>

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <span>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/hip/runtime.hpp"
#include "vmm/pausable_arena.hpp"

namespace vmm::test {
namespace {

/// Takes the next range that is freed, as another thread's `mmap` might.
class Squatter {
 public:
  explicit Squatter(stand_in::Controls& controls) {
    controls.after_address_free = [](void* address, std::size_t size) {
      find_stand_in()->after_address_free = nullptr;
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
      taken = {static_cast<std::byte*>(::mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0)),
               size};
      taken.front() = std::byte{7};
    };
  }
  Squatter(const Squatter&) = delete;
  Squatter& operator=(const Squatter&) = delete;
  ~Squatter() {
    find_stand_in()->after_address_free = nullptr;
    if (!taken.empty()) ::munmap(taken.data(), taken.size());
    taken = {};
  }

  static inline std::span<std::byte> taken;
};

stand_in::Controls& require_hoarding() {
  stand_in::Controls& controls = require_stand_in();
  if (rocm_version() != 702) SKIP("only 7.2 hoards");
  return controls;
}

TEST_CASE("a pause reports the memory that the runtime keeps and frees no address unasked") {
  const stand_in::Controls& controls = require_stand_in();
  PausableArena arena{open_device()};
  const Buffer buffer = arena.allocate(4_MiB, "weights");
  const int frees = controls.address_frees;
  CHECK(arena.pause().hoarded_bytes == (rocm_version() == 702 ? 4_MiB : 0));
  CHECK(controls.address_frees == frees);
}

TEST_CASE("addresses are renewed only where the runtime keeps the memory") {
  const stand_in::Controls& controls = require_stand_in();
  PausableArena arena{open_device(), {.renew_addresses = true}};
  const Buffer buffer = arena.allocate(4_MiB, "weights");
  const int frees = controls.address_frees;
  arena.pause();
  CHECK(controls.address_frees - frees == (rocm_version() == 702 ? 1 : 0));
}

TEST_CASE("with renewed addresses each pause gives the memory back and no pointer moves") {
  const auto gpu = open_device();
  PausableArena arena{gpu, {.renew_addresses = true}};
  arena.configure("kv", {.contents = Contents::discard});
  const Buffer small = arena.allocate(1000, "weights");
  const Buffer weights = arena.allocate(3_MiB, "weights");
  const Buffer kv = arena.allocate(1_GiB, "kv");
  upload(gpu, small, 1);
  upload(gpu, weights, 2);
  for (int cycle = 0; cycle < 3; ++cycle) {
    const std::size_t before = gpu.memory_info().free;
    CHECK(arena.pause().hoarded_bytes == 0);
    CHECK(gpu.memory_info().free >= before + 1_GiB);
    arena.resume();
    CHECK(holds(gpu, small, 1));
    CHECK(holds(gpu, weights, 2));
  }
}

TEST_CASE("with renewed addresses two tags that do not fit together can be swapped") {
  require_stand_in();
  const auto gpu = open_device();
  PausableArena arena{gpu, {.renew_addresses = true}};
  const auto most_of_the_device = [&](const char* tag, std::uint64_t seed) {
    arena.configure(tag, {.contents = Contents::discard});
    Buffer buffer = arena.allocate(stand_in::device_bytes / 3 * 2, tag);
    arena.mark(buffer.data(), 4_KiB, Mark::keep);
    upload(gpu, buffer.data(), 4_KiB, seed);
    return buffer;
  };
  const Buffer first = most_of_the_device("first", 1);
  arena.pause();
  const Buffer second = most_of_the_device("second", 2);
  CHECK(arena.swap("second", "first").hoarded_bytes == 0);
  CHECK(holds(gpu, first.data(), 4_KiB, 1));
  CHECK(arena.swap("first", "second").hoarded_bytes == 0);
  CHECK(holds(gpu, second.data(), 4_KiB, 2));
}

TEST_CASE("a lost address is an error that leaves the backup readable and moves nothing") {
  stand_in::Controls& controls = require_hoarding();
  const auto gpu = open_device();
  PausableArena arena{gpu, {.renew_addresses = true}};
  const Buffer one = arena.allocate(4_MiB, "weights");
  const Buffer two = arena.allocate(4_MiB, "weights");
  upload(gpu, one, 1);
  upload(gpu, two, 2);
  const std::size_t before = gpu.memory_info().free;
  {
    const Squatter squatter{controls};
    CHECK(arena.pause().hoarded_bytes == 0);
    CHECK(gpu.memory_info().free == before + 8_MiB);
    CHECK_OUT_OF(arena.resume(), Resource::address_space, "took the addresses");
    CHECK(arena.is_paused("weights"));
    Bytes saved(one.size());
    arena.read_backup(saved.data(), one.data(), one.size());
    CHECK(same_bytes(saved, pattern(one.size(), 1)));
    CHECK(Squatter::taken.front() == std::byte{7});
  }
  arena.resume();
  CHECK(holds(gpu, one, 1));
  CHECK(holds(gpu, two, 2));
}

TEST_CASE("freeing a buffer whose address was lost leaves the new owner's memory alone") {
  stand_in::Controls& controls = require_hoarding();
  const Reports reports;
  PausableArena arena{open_device(reports.options()), {.renew_addresses = true}};
  Buffer buffer = arena.allocate(4_MiB, "weights");
  const Squatter squatter{controls};
  arena.pause();
  REQUIRE(Squatter::taken.data() == buffer.data());
  CHECK(reports.messages().size() == 1);
  buffer.reset();
  CHECK(Squatter::taken.front() == std::byte{7});
  CHECK(reports.messages().size() == 1);
}

}  // namespace
}  // namespace vmm::test
