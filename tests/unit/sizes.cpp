#include <catch2/catch_test_macros.hpp>
#include <exception>
#include <new>

#include "support/errors.hpp"
#include "vmm/parse_size.hpp"

namespace vmm::test {
namespace {

TEST_CASE("sizes parse in any letter case with decimal or binary units") {
  CHECK(parse_size("0") == 0);
  CHECK(parse_size("4096") == 4096);
  CHECK(parse_size("12 B") == 12);
  CHECK(parse_size("8g") == 8_GiB);
  CHECK(parse_size("8Gi") == 8_GiB);
  CHECK(parse_size("512MiB") == 512_MiB);
  CHECK(parse_size("512mIb") == 512_MiB);
  CHECK(parse_size("1.5 GB") == 1'500'000'000);
  CHECK(parse_size(" 0.25\tTiB\n") == 256_GiB);
  CHECK(parse_size("1.001kb") == 1001);
  CHECK(parse_size("0.999999999999999999999999999999k") == 1023);
  CHECK(parse_size("18446744073709551615") == unlimited);
  CHECK(parse_size("16383.5P") == unlimited - 512_TiB + 1);
}

TEST_CASE("text that is not a size is refused with the reason") {
  for (const char* text : {"", " ", "GiB", "-1g", "+1g", ".5g", "1.g"}) {
    CHECK_REFUSED(parse_size(text), Cause::invalid_argument, "needs a number");
  }
  for (const char* text : {"1x", "1 g b", "1gibs", "1e9", "0x10", "1,5g", "1.5.5g", "1 2"}) {
    CHECK_REFUSED(parse_size(text), Cause::invalid_argument, "the unit must be");
  }
  for (const char* text : {"18446744073709551616", "16384P", "18446.75PB"}) {
    CHECK_REFUSED(parse_size(text), Cause::invalid_argument, "too large");
  }
  CHECK_REFUSED(parse_size("1.5"), Cause::invalid_argument, "\"1.5\" is not a size");
}

TEST_CASE("sizes are shown in the largest unit that fits") {
  CHECK(format_size(0) == "0 B");
  CHECK(format_size(1023) == "1023 B");
  CHECK(format_size(2_MiB) == "2 MiB");
  CHECK(format_size(2_MiB + 1) == "2.00 MiB");
  CHECK(format_size(1536_MiB) == "1.50 GiB");
  CHECK(format_size(unlimited) == "15.99 EiB");
}

TEST_CASE("every failure is a standard exception and a shortage is a bad_alloc") {
  const auto run_out = [] { throw OutOfMemory(Resource::host, "pin", 2_MiB, 1_KiB); };
  CHECK_THROWS_AS(run_out(), std::bad_alloc);
  CHECK_THROWS_AS(run_out(), std::exception);
  CHECK_OUT_OF(run_out(), Resource::host, "pin: out of host memory (2 MiB asked for, 1 KiB free)");
  CHECK_THROWS_AS(parse_size(""), std::exception);
}

}  // namespace
}  // namespace vmm::test
