#include <catch2/catch_test_macros.hpp>
#include <thread>
#include <utility>

#include "small.hpp"
#include "vmm/region.hpp"

namespace vmm::test::small {
namespace {

TEST_CASE("two threads that give a region to different peers both succeed") {
  Faults faults{{.granularity = page, .devices = 3}};
  Region region{Device<Fake>{0}, 2 * page, {.chunk_size = page}};
  region.commit(0, page);

  // The second call runs from start to end while the first waits for the device.
  bool is_first = true;
  faults.before(Call::synchronize_device, [&] {
    if (!std::exchange(is_first, false)) return;
    std::thread{[&] { region.set_access(Device<Fake>{2}, Access::read); }}.join();
  });
  region.set_access(Device<Fake>{1}, Access::read_write);
  faults.before(Call::synchronize_device, nullptr);

  region.commit();
  for (const std::size_t offset : {std::size_t{0}, page}) {
    const void* address = static_cast<std::byte*>(region.data()) + offset;
    CHECK(faults.access(address, 1) == Access::read_write);
    CHECK(faults.access(address, 2) == Access::read);
  }
}

}  // namespace
}  // namespace vmm::test::small
