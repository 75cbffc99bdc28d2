// Runtimes that cannot be used.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/child.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/hip/runtime.hpp"

namespace vmm::test {
namespace {

TEST_CASE("child: open an old runtime", "[.child]") {
  parent_socket();
  CHECK_REFUSED(Device<Hip>{0}, Cause::unavailable, "ROCm 6.4 or later is needed");
  CHECK_REFUSED(Device<Hip>{0}, Cause::unavailable, "this is 6.3");
}

TEST_CASE("a runtime older than 6.4 is refused with both versions named") {
  require_stand_in();
  Child child{"child: open an old runtime", {stand_in_profile("6.3")}};
  CHECK_THAT(child.finish(), Catch::Matchers::Equals(""));
}

TEST_CASE("a runtime that finds no GPU counts none and opening one gives its code") {
  if (int count = 0; hipGetDeviceCount(&count) != hipErrorNoDevice) SKIP("there is a device");
  CHECK(Device<Hip>::count() == 0);
  CHECK_REFUSED(Device<Hip>{0}, Cause::unavailable, "hipErrorNoDevice (100): there is no device");
}

}  // namespace
}  // namespace vmm::test
