#include "vmm/any_backend.hpp"

#include <catch2/catch_test_macros.hpp>
#include <cstddef>

#include "suite/arena_rig.hpp"
#include "vmm/backend/host.hpp"
#include "vmm/imported_buffer.hpp"

namespace vmm::test {
namespace {

TEST_CASE("an arena on an erased backend pauses, resumes and shares") {
  require_device();
  const Device<AnyBackend> gpu = erase_backend(Device<DefaultBackend>{0});
  CHECK(gpu.backend_name() == DefaultBackend::name);
  PausableArena arena{gpu};
  arena.set_properties("a", {.shareable = true});
  const Buffer buffer = arena.allocate(gpu.granularity(), "a");
  arena.fill(buffer.data(), std::byte{5}, buffer.size());
  CHECK(arena.pause().released_bytes == buffer.size());
  arena.resume();

  const ImportedBuffer imported{gpu, arena.export_buffer(buffer.data())};
  std::byte value{};
  gpu.copy(&value, imported.data(), 1);
  CHECK(value == std::byte{5});
}

TEST_CASE("an arena on an erased Host has its kernels") {
  PausableArena arena{erase_backend(Device<Host>{0})};
  arena.configure("a", {.pack = true});
  const Buffer buffer = arena.allocate(2_MiB, "a");
  arena.fill(buffer.data(), std::byte{5}, buffer.size());
  CHECK(arena.pause().saved_bytes < buffer.size() / 2);
}

struct RenamedHost : Host {
  static constexpr const char* name = "renamed";
};

TEST_CASE("erased devices of two backends do not mix") {
  const Device<AnyBackend> one = erase_backend(Device<Host>{0});
  const Device<AnyBackend> other = erase_backend(Device<RenamedHost>{0});
  CHECK(one != other);
  VmmAllocator allocator{one};
  CHECK_REFUSED(allocator.set_access("a", other, Access::read), Cause::unavailable, "cannot reach");
  Reservation addresses{one, 1};
  CHECK_REFUSED(addresses.map(0, RawAllocation{other, 1}), Cause::invalid_argument, "backend");
}

}  // namespace
}  // namespace vmm::test
