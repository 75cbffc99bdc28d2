#include "support/device.hpp"

#include <catch2/catch_test_macros.hpp>
#include <utility>

namespace vmm::test {

void require_device() {
  if (Device<DefaultBackend>::count() != 0) return;
#ifdef VMM_REQUIRE_GPU
  FAIL("no device for the " << DefaultBackend::name << " backend");
#else
  SKIP("no device for the " << DefaultBackend::name << " backend");
#endif
}

Device<DefaultBackend> open_device(DeviceOptions options) {
  require_device();
  return Device<DefaultBackend>{0, std::move(options)};
}

}  // namespace vmm::test
