#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "support/bytes.hpp"
#include "support/errors.hpp"
#include "support/quota_file.hpp"
#include "vmm/backend/host.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/detail/quota/host_memory_budget.hpp"
#include "vmm/region.hpp"

namespace vmm::test {
namespace {

/// A stand-in for /proc and /sys.
class KernelFiles {
 public:
  KernelFiles() = default;
  KernelFiles(const KernelFiles&) = delete;
  KernelFiles& operator=(const KernelFiles&) = delete;
  ~KernelFiles() { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream{root_ / path} << text;
  }
  [[nodiscard]] std::size_t available() const { return detail::available_host_memory(root_); }
  [[nodiscard]] auto limits() const { return detail::host_memory_limits(root_); }

 private:
  std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / ("vmm-kernel-" + std::to_string(::getpid()));
};

TEST_CASE("available host memory is the least that the machine and its cgroups allow") {
  const KernelFiles files;
  CHECK(files.available() == unlimited);
  files.write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:     50 kB\n");
  CHECK(files.available() == 50_KiB);

  files.write("proc/self/cgroup", "0::/pod/job\n");
  files.write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  files.write("sys/fs/cgroup/pod/memory.max", "9000\n");
  files.write("sys/fs/cgroup/pod/memory.current", "5000\n");
  files.write("sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 300\nactive_file 20\n");
  CHECK(files.available() == 4320);

  files.write("proc/self/cgroup", "4:memory:/\n");
  files.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  files.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "800\n");
  CHECK(files.available() == 0);
}

TEST_CASE("what backups leave free grows with the machine and with each cgroup") {
  const KernelFiles files;
  files.write("proc/meminfo", "MemTotal: 2147483648 kB\nMemAvailable: 50 kB\n");
  files.write("proc/self/cgroup", "4:memory:/job\n0::/pod/job\n");
  files.write("sys/fs/cgroup/pod/memory.max", std::to_string(128_GiB));
  files.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", std::to_string(1_GiB));
  const auto limits = files.limits();
  REQUIRE(limits.size() == 3);
  CHECK(limits[0].headroom() == 4_GiB);
  CHECK(limits[0].low_mark() == 36_GiB);
  CHECK(limits[1].headroom() == 2_GiB);
  CHECK(limits[1].low_mark() == 18_GiB);
  CHECK(limits[2].headroom() == 64_MiB);
  CHECK(limits[2].low_mark() == 192_MiB);
}

TEST_CASE("when others have claimed all host memory, a claim ends at once, even one of no bytes") {
  const std::string topic = "test " + std::to_string(::getpid()) + " ";  // No arena reads it.
  const detail::HostMemoryTopics topics{.claimed = {topic.c_str()}};
  detail::HostMemoryLedgers others{topics.claimed, detail::host_memory_limits()};
  others.set_own(detail::largest_size);
  detail::HostMemoryBudget budget{topics};
  CHECK_THROWS_AS(budget.claim(1, "back up"), OutOfMemory);
  CHECK(budget.claim(0, "back up") != nullptr);
}

TEST_CASE("host memory is counted within the arena while a stopped process has the ledger locked") {
  const std::string name = "locked " + std::to_string(::getpid()) + " ";  // No arena reads it.
  const detail::HostMemoryTopic topic{name.c_str()};
  const std::vector machine{detail::host_memory_limits().front()};
  detail::HostMemoryLedgers others{topic, machine};
  others.set_own(5);

  struct stat status{};
  REQUIRE(::stat(machine[0].file.c_str(), &status) == 0);
  const auto path = quota_file_of('\0' + name + std::to_string(status.st_ino));
  {
    const detail::FileDescriptor ledger{::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"};
    REQUIRE(::flock(ledger.get(), LOCK_EX) == 0);
    const detail::FileUnlock unlock{ledger.get()};
    detail::HostMemoryLedgers alone{topic, machine};
    alone.set_own(2);
    CHECK(alone.total(0) == 2);
  }
  CHECK(detail::HostMemoryLedgers{topic, machine}.total(0) == 5);
}

TEST_CASE("Host memory is really there once committed and really gone afterwards") {
  const Device<Host> device;
  Region region{device, 1};
  const auto is_resident = [&] {
    unsigned char state = 0;
    REQUIRE(::mincore(region.data(), 1, &state) == 0);
    return (state & 1U) != 0;
  };
  region.commit();
  device.fill(region.data(), std::byte{1}, 1);
  CHECK(is_resident());
  region.decommit();
  CHECK_FALSE(is_resident());
  CHECK_REFUSED(download(device, region.data(), 1), Cause::invalid_argument, "not mapped");
}

}  // namespace
}  // namespace vmm::test
