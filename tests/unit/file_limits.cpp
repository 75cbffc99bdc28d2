// `Host` and named quotas keep their memory in files, where a shortage can raise a signal.

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <string>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/errors.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

/// The limit holds only during `work`, since it would also cut short Catch2's report.
template <class Work>
void with_file_size_limit(std::size_t bytes, Work work) {
  struct Restore {
    rlimit usual{};
    ~Restore() { ::setrlimit(RLIMIT_FSIZE, &usual); }
  } restore;
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &restore.usual) == 0);
  const rlimit tight{bytes, restore.usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  work();
}

TEST_CASE("Host pauses and resumes any number of times under a limit on the size of files") {
  const std::size_t limit = GENERATE(std::size_t{0}, 1_MiB, 16_MiB);
  const Device<Host> gpu;
  PausableArena arena{gpu};
  Buffer weights;
  with_file_size_limit(limit, [&] {
    weights = arena.allocate(4_MiB, "weights");
    upload(gpu, weights, 1);
    for (int cycle = 0; cycle < 16; ++cycle) {
      arena.pause();
      arena.resume();
    }
  });
  CHECK(holds(gpu, weights, 1));
}

TEST_CASE("Host memory that no file may hold has aliases and is given back") {
  const auto shared_mappings = [] {
    std::size_t count = 0;
    std::ifstream maps{"/proc/self/maps"};
    for (std::string line; std::getline(maps, line);)
      count += line.ends_with("/dev/zero (deleted)");
    return count;
  };
  const std::size_t before = shared_mappings();
  const Device<Host> gpu;
  Region region{gpu, 4_MiB, {.chunk_size = 2_MiB}};
  with_file_size_limit(0, [&] { region.commit(0, 2_MiB); });
  CHECK(shared_mappings() > before);
  region.alias(2_MiB, region, 0, 2_MiB);
  upload(gpu, region.data(), 2_MiB, 1);
  region.decommit(0, 2_MiB);
  CHECK(holds(gpu, byte_at(region.data(), 2_MiB), 2_MiB, 1));
  region.decommit();
  CHECK(shared_mappings() == before);
}

TEST_CASE("what must be a file is refused if it is over the limit on the size of files") {
  const Device<Host> gpu;
  const auto make_shareable = [&] { return RawAllocation{gpu, 2_MiB, {.shareable = true}}; };
  CHECK_REFUSED(with_file_size_limit(2_MiB - 1, make_shareable), Cause::system, "too large");
  CHECK_NOTHROW(with_file_size_limit(2_MiB, make_shareable));

  const auto join = [] {
    return Quota::named("vmm tests, limit " + std::to_string(::getpid()), 1);
  };
  CHECK_REFUSED(with_file_size_limit(100, join), Cause::system, "too large");
  const Quota existing = join();
  CHECK_NOTHROW(with_file_size_limit(100, join));
}

/// Gives this process a /dev/shm of its own, with room for one page.
bool mount_tiny_shm() {
  if (::unshare(CLONE_NEWNS) != 0) return false;
  return ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         ::mount("tmpfs", "/dev/shm", "tmpfs", 0, "nr_blocks=1") == 0;
}

TEST_CASE("a full /dev/shm refuses a new named quota and lets one that exists be joined") {
  enum Outcome { right, cannot_mount, not_refused, left_a_file, not_joined };
  const int outcome = run_forked([] {
    if (!mount_tiny_shm()) return cannot_mount;
    {
      const Quota first = Quota::named("first", 7);
      if (Quota::named("first", 1).limit() != 7) return not_joined;
      try {
        static_cast<void>(Quota::named("second", 1));
        return not_refused;
      } catch (const OutOfMemory& error) {
        if (error.code() != ENOSPC) throw;
      }
    }
    return std::filesystem::is_empty("/dev/shm") ? right : left_a_file;
  });
  if (outcome == cannot_mount) SKIP("this process may not mount a file system");
  CHECK(outcome == right);
}

}  // namespace
}  // namespace vmm::test
