// Catch2's main, except that a run of all cases leaves out those that the loaded ROCm rules out.

#include <catch2/catch_session.hpp>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <string>

#include "support/hip/runtime.hpp"

namespace {

struct Exemption {
  int first_version;
  int last_version;
  const char* reason;
  const char* test_case;
};

constexpr int every_later = std::numeric_limits<int>::max();
constexpr const char* faults_abort = "a fault aborts the process";
constexpr const char* unmap_waits = "an unmap waits for every stream";

/// What no library could do on these versions.
constexpr Exemption exemptions[] = {
    {604, 604, faults_abort, "a faulted stream gives an error and not a hang"},
    {604, 604, faults_abort,
     "after a kernel fault calls fail without hanging and backups can be read"},
    {714, every_later, unmap_waits,
     "under pressure an allocation waits for the shortfall and no more"},
};

}  // namespace

int main(int argc, char** argv) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  if (std::getenv(vmm::stand_in::profile_variable) && vmm::test::find_stand_in() == nullptr) {
    std::cerr << "The stand-in was asked for, but the real runtime was loaded.\n";
    return 1;
  }
  Catch::Session session;
  if (const int status = session.applyCommandLine(argc, argv); status != 0) return status;
  if (auto& filters = session.configData().testsOrTags; filters.empty()) {
    const int version = vmm::test::rocm_version();
    for (const auto& [first, last, reason, test_case] : exemptions) {
      if (version < first || version > last) continue;
      std::cout << "Left out, since on this ROCm " << reason << ": " << test_case << '\n';
      filters.push_back("~\"" + std::string{test_case} + '"');
    }
  }
  return session.run();
}
