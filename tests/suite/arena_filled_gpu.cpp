// Giving memory back on a GPU that really has none free.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <vector>

#include "suite/arena_rig.hpp"
#include "vmm/raw_allocation.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

/// Takes all the pages that the driver will give, and then the streams that still fit.
class AllDeviceMemory {
 public:
  explicit AllDeviceMemory(const Device<DefaultBackend>& gpu) {
    for (std::size_t size = 1_GiB; size >= gpu.granularity(); size /= 2) {
      take_while_possible([&] { pages_.emplace_back(gpu, size); });
    }
    take_while_possible([&] { streams_.emplace_back(gpu); });
  }

 private:
  template <class Take>
  static void take_while_possible(Take take) {
    constexpr int most = 1024;
    try {
      for (int i = 0; i < most; ++i) take();
    } catch (const OutOfMemory&) {
      return;
    }
  }

  std::vector<RawAllocation<DefaultBackend>> pages_;
  std::vector<Stream<DefaultBackend>> streams_;
};

TEST_CASE("a new arena gives memory back on a device that has none free", "[fills-device]") {
  if (!device_is_cuda) SKIP("only a real GPU has memory that can be filled");
  const int kind = GENERATE(0, 1, 2);
  CAPTURE(kind);
  RealRig rig;
  rig.arena.configure("a", {.detect_changes = kind == 1,
                            .pack = kind != 0,
                            .verify = kind != 0,
                            .storage = kind == 2 ? Storage::disk : Storage::host});
  const Bytes bytes = weight_bytes(96_MiB, 1);
  const Buffer first = rig.filled(bytes, "a");
  const Buffer second = rig.filled(bytes, "a");
  const Buffer other = rig.filled(256_MiB, "b", 2);
  {
    const AllDeviceMemory before_release{rig.gpu};
    CHECK(rig.arena.release("a", 1).released_bytes == first.size());
    const AllDeviceMemory before_pause{rig.gpu};
    CHECK(rig.arena.pause("a").released_bytes == second.size());
    const AllDeviceMemory before_swap{rig.gpu};
    CHECK(rig.arena.swap("b", "a").released_bytes == other.size());
  }
  rig.arena.resume();
  CHECK(rig.has(first, bytes));
  CHECK(rig.has(second, bytes));
  CHECK(holds(rig.gpu, other, 2));
}

}  // namespace
}  // namespace vmm::test
