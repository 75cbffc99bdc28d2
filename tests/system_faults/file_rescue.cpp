// A writer comes for the file of a paused tag while the system refuses what the rescue copy needs.

#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <future>
#include <span>
#include <string>

#include "support/bytes.hpp"
#include "support/temporary_file.hpp"
#include "system_faults/interpose.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

/// A paused tag whose only copy is a leased file. That is on tmpfs, so no copy can go beside it.
struct PausedFromFile {
  explicit PausedFromFile(const TagOptions& options) {
    arena.configure("w", options);
    arena.load(buffer.data(), size, {file.path()});
    if (arena.pause().saved_bytes != 0) SKIP("this system has no file leases");
  }

  [[nodiscard]] int truncate() const { return ::truncate(file.path().c_str(), 0); }

  static constexpr std::size_t size = 9_MiB;  // More than one thread copies.
  const TemporaryFile file{pattern(size, 1), "/dev/shm/vmm-test"};
  Device<Host> gpu;
  PausableArena<Host> arena{gpu, {.threads = 2}};
  Buffer buffer = arena.allocate(size, "w");
};

TEST_CASE("a rescue copy loses nothing when the system refuses") {
  const Storage storage = GENERATE(Storage::host, Storage::disk);
  const Service service = GENERATE(Service::thread, Service::mmap, Service::file, Service::heap);
  bool has_failed = true;
  // A rescue that runs out of heap is tried again only after a while, so not each use is failed.
  for (std::size_t n = 1; has_failed; n += service == Service::heap ? n : 1) {
    CAPTURE(storage, service, n);
    PausedFromFile tag{{.storage = storage}};
    fail_nth_use(service, n);
    const int result = tag.truncate();
    has_failed = stop_failing();
    CHECK(result == 0);
    tag.arena.resume();
    CHECK(holds(tag.gpu, tag.buffer, 1));
  }
}

TEST_CASE(
    "with no room for a rescue copy, the writer waits for room or until the bytes are freed") {
  const bool frees = GENERATE(false, true);
  PausedFromFile tag{{.directory = "/no/such/directory"}};
  const std::string text = "MemAvailable: 0 kB\n";
  const TemporaryFile meminfo{std::as_bytes(std::span{text})};
  replace_meminfo(meminfo.path().c_str());
  auto writer = std::async(std::launch::async, [&] { return tag.truncate(); });
  CHECK(writer.wait_for(std::chrono::milliseconds{200}) == std::future_status::timeout);
  if (frees) {
    tag.buffer.reset();
    writer.wait();
  }
  replace_meminfo(nullptr);
  CHECK(writer.get() == 0);
  for (int cycle = 0; cycle < 2 && !frees; ++cycle) {
    tag.arena.resume();
    CHECK(holds(tag.gpu, tag.buffer, 1));
    tag.arena.pause();
  }
}

}  // namespace
}  // namespace vmm::test
