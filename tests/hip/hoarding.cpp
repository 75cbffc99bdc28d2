// ROCm 7.2 keeps released memory for as long as its addresses stay reserved.

#include <sys/mman.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <optional>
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

/// While this lives, replacing the CPU mapping does not help, so addresses have to be renewed.
class StubbornHoarding {
 public:
  StubbornHoarding() { controls.hoards_until_freed = true; }
  StubbornHoarding(const StubbornHoarding&) = delete;
  StubbornHoarding& operator=(const StubbornHoarding&) = delete;
  ~StubbornHoarding() { controls.hoards_until_freed = false; }

  stand_in::Controls& controls = require_hoarding();

 private:
  static stand_in::Controls& require_hoarding() {
    stand_in::Controls& found = require_stand_in();
    if (rocm_version() != 702) SKIP("only 7.2 hoards");
    return found;
  }
};

TEST_CASE("at the defaults all that is given back is free, and no address is freed for that") {
  const stand_in::Controls& controls = require_stand_in();
  const auto gpu = open_device();
  PausableArena arena{gpu};
  arena.configure("kv", {.contents = Contents::discard});
  auto pages = arena.allocate_growable(8_MiB, "kv");
  pages.resize(8_MiB);
  const int frees = controls.address_frees;
  const std::size_t before = gpu.memory_info().free;
  pages.resize(6_MiB);
  CHECK(gpu.memory_info().free == before + 2_MiB);
  CHECK(arena.release("kv", 2_MiB).hoarded_bytes == 0);
  CHECK(gpu.memory_info().free == before + 4_MiB);
  CHECK(arena.pause().hoarded_bytes == 0);
  CHECK(gpu.memory_info().free == before + 8_MiB);
  CHECK(controls.address_frees == frees);
}

TEST_CASE("a pause fails and says why if the runtime keeps the memory in spite of all") {
  const StubbornHoarding runtime;
  const auto gpu = open_device();
  PausableArena arena{gpu};
  const Buffer buffer = arena.allocate(4_MiB, "weights");
  upload(gpu, buffer, 1);
  runtime.controls.failing_address_free = 1;
  CHECK_REFUSED(arena.pause(), Cause::driver, "the driver keeps the memory");
  arena.resume();
  CHECK(holds(gpu, buffer, 1));
}

TEST_CASE("each pause gives the memory back and no pointer moves") {
  std::optional<StubbornHoarding> runtime;
  if (GENERATE(false, true)) runtime.emplace();
  const auto gpu = open_device();
  PausableArena arena{gpu};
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

TEST_CASE("two tags that do not fit together can be swapped whatever the runtime keeps") {
  require_stand_in();
  std::optional<StubbornHoarding> runtime;
  if (GENERATE(false, true)) runtime.emplace();
  const auto gpu = open_device();
  PausableArena arena{gpu};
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
  const StubbornHoarding runtime;
  const auto gpu = open_device();
  PausableArena arena{gpu};
  const Buffer one = arena.allocate(4_MiB, "weights");
  const Buffer two = arena.allocate(4_MiB, "weights");
  upload(gpu, one, 1);
  upload(gpu, two, 2);
  const std::size_t before = gpu.memory_info().free;
  {
    const Squatter squatter{runtime.controls};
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
  const StubbornHoarding runtime;
  const Reports reports;
  PausableArena arena{open_device(reports.options())};
  Buffer buffer = arena.allocate(4_MiB, "weights");
  const Squatter squatter{runtime.controls};
  arena.pause();
  REQUIRE(Squatter::taken.data() == buffer.data());
  CHECK(reports.messages().size() == 1);
  buffer.reset();
  CHECK(Squatter::taken.front() == std::byte{7});
  CHECK(reports.messages().size() == 1);
}

}  // namespace
}  // namespace vmm::test
