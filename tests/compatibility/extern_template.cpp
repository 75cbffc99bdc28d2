#include <catch2/catch_test_macros.hpp>
#include <vmm/vmm.hpp>

// In a header that your files include.
extern template class vmm::VmmAllocator<vmm::DefaultBackend>;
extern template class vmm::PausableArena<vmm::DefaultBackend>;

TEST_CASE("an arena works from a file that does not instantiate it") {
  const vmm::Device<vmm::DefaultBackend> gpu{0};
  vmm::PausableArena arena{gpu};
  arena.configure("weights", {.retain = true});
  const vmm::Buffer weights = arena.allocate(sizeof(int), "weights");
  int value = 7;
  gpu.copy(weights.data(), &value, sizeof value);

  arena.prepare();
  arena.pause();
  CHECK(arena.stats().resident_bytes == 0);
  arena.resume_async().wait();

  value = 0;
  gpu.copy(&value, weights.data(), sizeof value);
  CHECK(value == 7);
}
