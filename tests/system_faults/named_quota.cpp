#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <cerrno>
#include <cstddef>
#include <string>

#include "system_faults/interpose.hpp"
#include "vmm/quota.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a named quota asks for its file's storage and reports that there is none") {
  const std::string name = "vmm tests, no space " + std::to_string(::getpid());
  std::size_t out_of_space = 0;
  for (std::size_t n = 1;; ++n) {
    fail_nth_use(Service::file, n);
    try {
      static_cast<void>(Quota::named(name, 1));
    } catch (const OutOfMemory& error) {
      if (error.code() == ENOSPC && error.resource() == Resource::host) ++out_of_space;
    }
    if (!stop_failing()) break;
    CHECK(Quota::named(name, 2).limit() == 2);
  }
  CHECK(out_of_space == 1);
}

}  // namespace
}  // namespace vmm::test
