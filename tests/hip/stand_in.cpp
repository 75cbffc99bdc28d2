// The stand-in is as hostile as the versions that it stands in for. The library never makes these
// calls, so nothing else would show if the stand-in came to accept them.

#include <sys/resource.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <cstdint>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/hip/runtime.hpp"
#include "vmm/detail/backend/hip_access.hpp"
#include "vmm/event.hpp"
#include "vmm/reservation.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

/// Mappings of 2 and 4 MiB side by side, with no access, made behind the library's back.
struct UnequalPair {
  UnequalPair() {
    expect_hip(hipMemMap(range.data(), 2_MiB, 0, small.native(), 0), "hipMemMap");
    expect_hip(hipMemMap(second, 4_MiB, 0, large.native(), 0), "hipMemMap");
  }
  UnequalPair(const UnequalPair&) = delete;
  UnequalPair& operator=(const UnequalPair&) = delete;
  ~UnequalPair() {
    static_cast<void>(hipMemUnmap(range.data(), 2_MiB));
    static_cast<void>(hipMemUnmap(second, 4_MiB));
    static_cast<void>(hipGetLastError());
  }

  Device<Hip> gpu{0};
  RawAllocation<Hip> small{gpu, 2_MiB};
  RawAllocation<Hip> large{gpu, 4_MiB};
  Reservation<Hip> range{gpu, 6_MiB};
  void* second = byte_at(range.data(), 2_MiB);
};

TEST_CASE("the stand-in misreports overlaps and refuses access as its version does") {
  require_stand_in();
  const UnequalPair pair;
  CHECK(hipMemMap(pair.second, 2_MiB, 0, pair.small.native(), 0) ==
        (rocm_version() < 714 ? hipSuccess : hipErrorOutOfMemory));
  CHECK(hipMemMap(pair.second, 2_MiB, 2_MiB, pair.large.native(), 0) == hipErrorInvalidValue);

  const hipMemAccessDesc rights{detail::hip_location(0), hipMemAccessFlagsProtReadWrite};
  CHECK(hipMemSetAccess(pair.second, 4_MiB, &rights, 1) ==
        (rocm_version() == 702 ? hipErrorInvalidValue : hipSuccess));
  CHECK(hipMemSetAccess(pair.range.data(), 1_MiB, &rights, 1) ==
        (rocm_version() < 700 ? hipSuccess : hipErrorInvalidValue));
  CHECK(hipMemSetAccess(pair.range.data(), 8_MiB, &rights, 1) == hipErrorInvalidValue);
}

TEST_CASE("the stand-in takes the address just past a mapping for part of it") {
  require_stand_in();
  const UnequalPair pair;
  expect_hip(hipMemUnmap(pair.second, 4_MiB), "hipMemUnmap");
  const hipMemLocation location = detail::hip_location(0);
  unsigned long long flags = 0;
  CHECK(hipMemGetAccess(&flags, &location, pair.second) == hipSuccess);
  CHECK(hipMemGetAccess(&flags, &location, byte_at(pair.second, 1)) == hipErrorInvalidValue);
  expect_hip(hipMemMap(pair.second, 4_MiB, 0, pair.large.native(), 0), "hipMemMap");
}

struct Misuse {
  const char* version;
  const char* complaint;
  void (*commit)(const UnequalPair&);
};

constexpr Misuse misuses[] = {
    {"6.4", "not one whole mapping",
     [](const UnequalPair& pair) { static_cast<void>(hipMemUnmap(pair.range.data(), 6_MiB)); }},
    {"6.4", "the event's stream was destroyed",
     [](const UnequalPair& pair) {
       Event event{pair.gpu};
       event.record(Stream{pair.gpu});
       event.synchronize();
     }},
    {"6.4", "the device faulted",
     [](const UnequalPair& pair) { static_cast<void>(hipMemset(pair.second, 0, 1)); }},
    {"7.2", "the range is mapped",
     [](const UnequalPair& pair) { static_cast<void>(hipMemAddressFree(pair.range.data(), 1)); }},
    {"7.2", "the handle was released",
     [](const UnequalPair& pair) {
       const Hip::Handle stale = RawAllocation{pair.gpu, 1}.native();
       static_cast<void>(hipMemRelease(stale));
     }},
    {"7.14", "the stream was destroyed",
     [](const UnequalPair& pair) {
       const Hip::Stream stale = Stream{pair.gpu}.native();
       static_cast<void>(hipStreamSynchronize(stale));
     }},
};

TEST_CASE("child: misuse the stand-in", "[.child]") {
  const std::uint64_t index = receive_number(parent_socket());
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  misuses[index].commit(UnequalPair{});
}

TEST_CASE("the stand-in aborts with the reason where its version would crash") {
  require_stand_in();
  for (std::size_t index = 0; index < std::size(misuses); ++index) {
    Child child{"child: misuse the stand-in", {stand_in_profile(misuses[index].version)}};
    send_number(child.socket(), index);
    CHECK(child.finish().starts_with("exit status 134"));
    CHECK_THAT(child.output(), Catch::Matchers::ContainsSubstring(misuses[index].complaint));
  }
}

}  // namespace
}  // namespace vmm::test
