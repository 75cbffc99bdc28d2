// File descriptors: 7.14 holds one for each handle, and 7.1 changed how they are imported.

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <vector>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/hip/runtime.hpp"
#include "vmm/pausable_arena.hpp"

namespace vmm::test {
namespace {

class UsualDescriptorLimit {
 public:
  UsualDescriptorLimit() {
    REQUIRE(::getrlimit(RLIMIT_NOFILE, &before_) == 0);
    const rlimit usual{1024, before_.rlim_max};
    REQUIRE(::setrlimit(RLIMIT_NOFILE, &usual) == 0);
  }
  UsualDescriptorLimit(const UsualDescriptorLimit&) = delete;
  UsualDescriptorLimit& operator=(const UsualDescriptorLimit&) = delete;
  ~UsualDescriptorLimit() { ::setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("128 GiB can be allocated and paused under a limit of 1024 descriptors") {
  const auto gpu = open_device();
  if (gpu.memory_info().free < 130_GiB) SKIP("the device is too small");
  const UsualDescriptorLimit limit;
  for (const std::size_t size : {128_GiB, 256_MiB}) {
    PausableArena arena{gpu, {.renew_addresses = true}};
    arena.configure("kv", {.contents = Contents::discard});
    std::vector<Buffer> buffers(128_GiB / size);
    for (Buffer& buffer : buffers) buffer = arena.allocate(size, "kv");
    arena.pause();
    CHECK(arena.resume().restored_bytes == 128_GiB);
    void* last = byte_at(buffers.back().data(), size - 4_KiB);
    upload(gpu, last, 4_KiB, 1);
    CHECK(holds(gpu, last, 4_KiB, 1));
  }
}

TEST_CASE("running out of descriptors is not blamed on device memory") {
  const auto gpu = open_device();
  if (rocm_version() < 714) SKIP("handles hold no descriptor before 7.14");
  const UsualDescriptorLimit limit;
  Region region{gpu, 1100 * gpu.granularity(), {.chunk_size = gpu.granularity()}};
  CHECK_OUT_OF(region.commit(), Resource::file_descriptors);
  CHECK(region.committed_bytes() == 0);
  region.commit(0, 500 * gpu.granularity());
}

TEST_CASE("running out of device memory says how much is free") {
  require_stand_in();
  const auto gpu = open_device();
  const RawAllocation most{gpu, gpu.memory_info().free - 2_MiB};
  CHECK_OUT_OF((RawAllocation{gpu, 4_MiB}), Resource::device, format_size(2_MiB).c_str());
}

TEST_CASE("child: import descriptor zero", "[.child]") {
  parent_socket();
  const auto gpu = open_device();
  const RawAllocation memory{gpu, 1, {.shareable = true}};
  const detail::FileDescriptor exported{memory.to_descriptor(), "export"};
  Reservation range{gpu, 1};
  upload(gpu, range.map(0, memory), 1);
  const auto import = [&](int fd) {
    return range.map(0, RawAllocation<Hip>::from_descriptor(gpu, fd, memory.size()));
  };
  REQUIRE(::dup2(exported.get(), 0) == 0);
  CHECK(holds(gpu, import(0), 1));
  REQUIRE(::close(0) == 0);  // Now a plain duplicate would be 0.
  CHECK(holds(gpu, import(exported.get()), 1));
}

TEST_CASE("any descriptor can be imported on both sides of the change of convention") {
  require_device();
  for (const char* version : {"6.4", "7.0", "7.1", "7.14"}) {
    CAPTURE(version);
    std::vector<std::string> environment;
    if (find_stand_in() != nullptr) environment.push_back(stand_in_profile(version));
    Child child{"child: import descriptor zero", environment};
    CHECK_THAT(child.finish(), Catch::Matchers::Equals(""));
  }
}

}  // namespace
}  // namespace vmm::test
