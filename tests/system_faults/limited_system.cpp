// Backups on a machine that is short of memory, and on a file system that lacks a feature.

#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <utility>

#include "support/bytes.hpp"
#include "system_faults/interpose.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

/// While this lives, the kernel seems to say that so much host memory is available. The figure does
/// not fall when memory is touched.
class AvailableMemory {
 public:
  explicit AvailableMemory(std::size_t bytes) {
    std::ofstream{path_} << "MemAvailable: " << bytes / 1024 << " kB\n";
    replace_meminfo(path_.c_str());
  }
  AvailableMemory(const AvailableMemory&) = delete;
  AvailableMemory& operator=(const AvailableMemory&) = delete;
  ~AvailableMemory() {
    replace_meminfo(nullptr);
    std::filesystem::remove(path_);
  }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("vmm-meminfo-" + std::to_string(::getpid()));
};

/// Runs once, when a pause has been granted its host memory and has not touched any.
std::function<void()> while_untouched;

Tracer tracer_for_untouched_memory() {
  static int pin_phases = 0;
  static bool in_pin_phase = false;
  pin_phases = 0;
  Tracer tracer;
  tracer.begin = [](const char* name) { in_pin_phase = std::string{name} == "vmm pin"; };
  tracer.end = [] {
    if (std::exchange(in_pin_phase, false) && ++pin_phases == 1) while_untouched();
  };
  return tracer;
}

constexpr std::size_t tag_size = 8_MiB;
/// What the library leaves to the rest of the process, and room for one backup but not for two.
constexpr std::size_t room_for_one = 64_MiB + tag_size * 3 / 2;

/// Returns whether a tag of its own arena was refused host memory.
bool is_refused_a_backup() {
  PausableArena arena{Device<Host>{0}};
  const Buffer buffer = arena.allocate(tag_size);
  try {
    arena.pause();
  } catch (const OutOfMemory& error) {
    return error.resource() == Resource::host;
  }
  return false;
}

bool is_refused_in_a_child() {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(is_refused_a_backup() ? 1 : 0);
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  REQUIRE(WIFEXITED(status));
  return WEXITSTATUS(status) == 1;
}

TEST_CASE("two pauses at once cannot both count on the same host memory") {
  const auto is_refused = GENERATE(&is_refused_a_backup, &is_refused_in_a_child);
  const AvailableMemory machine{room_for_one};
  PausableArena arena{Device<Host>{0}, {.tracer = tracer_for_untouched_memory()}};
  const Buffer buffer = arena.allocate(tag_size);
  bool refused_meanwhile = false;
  while_untouched = [&] { refused_meanwhile = is_refused(); };
  arena.pause();
  CHECK(refused_meanwhile);
  CHECK_FALSE(is_refused());  // Touched memory is left to the kernel's figure.
}

TEST_CASE("a tag spills when another pause has just taken the host memory") {
  const AvailableMemory machine{1_GiB + room_for_one};
  PausableArena arena{Device<Host>{0}, {.tracer = tracer_for_untouched_memory()}};
  PausableArena other{arena.device()};
  other.configure("spills", {.storage = Storage::spill});
  const Buffer first = arena.allocate(tag_size);
  const Buffer second = other.allocate(tag_size, "spills");
  while_untouched = [&] { other.pause(); };
  arena.pause();
  CHECK(arena.stats().backup_bytes == tag_size);
  CHECK(other.stats().disk_bytes == tag_size);
}

TEST_CASE("a disk backup works on a file system that has no fallocate") {
  PausableArena arena{Device<Host>{0}};
  const Buffer buffer = arena.allocate(3_MiB, "a");
  upload(arena.device(), buffer, 1);
  const WithoutFallocate file_system;
  arena.configure("a", {.storage = Storage::disk});
  CHECK(arena.pause().saved_bytes == 3_MiB);
  arena.resume();
  CHECK(holds(arena.device(), buffer, 1));
  CHECK(WithoutFallocate::refusals() != 0);
}

}  // namespace
}  // namespace vmm::test
