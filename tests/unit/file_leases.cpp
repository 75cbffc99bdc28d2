// File leases and clones beside signals, forks and limits.

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <cstddef>
#include <filesystem>
#include <future>
#include <list>
#include <vector>

#include "suite/file_rig.hpp"
#include "support/child.hpp"
#include "vmm/detail/os/input_file.hpp"

namespace vmm::test {
namespace {

bool opens_for_writing_at_once(const TemporaryFile& file) {
  return ::close(::open(file.path().c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC)) == 0;
}

TEST_CASE("a writer's notice reaches no signal handler of the program's") {
  require_file_leases();
  static std::atomic<int> signals;
  signals = 0;
  const auto count = [](int) { ++signals; };
  const auto old_urgent = std::signal(SIGURG, count);
  const auto old_io = std::signal(SIGIO, count);
  {
    FileRig rig;
    rig.load();
    rig.arena.pause();
    overwrite_unnoticeably(rig.file, 3);
    rig.arena.resume();
    CHECK(rig.is_intact());
  }
  CHECK(std::signal(SIGURG, old_urgent) == +count);
  CHECK(std::signal(SIGIO, old_io) == +count);
  CHECK(signals == 0);
}

TEST_CASE("child: waits for a signal that every thread blocks", "[.child]") {
  parent_socket();
  sigset_t urgent{};
  ::sigemptyset(&urgent);
  ::sigaddset(&urgent, SIGURG);
  ::pthread_sigmask(SIG_BLOCK, &urgent, nullptr);
  FileRig rig;
  rig.load();
  ::kill(::getpid(), SIGURG);
  rig.arena.pause();
  overwrite_unnoticeably(rig.file, 3);
  const timespec patience{30, 0};
  CHECK(::sigtimedwait(&urgent, nullptr, &patience) == SIGURG);
}

TEST_CASE("the thread that watches leases keeps no signal from the program") {
  require_file_leases();
  CHECK_BLANK(Child{"child: waits for a signal that every thread blocks"}.finish());
}

TEST_CASE("a forked child neither ends its parent's lease nor gets past it") {
  require_file_leases();
  FileRig rig;
  rig.load();
  rig.arena.pause();
  CHECK(run_forked([&] {
          rig.buffer = {};
          const PausableArena destroyed = std::move(rig.arena);
          return 0;
        }) == 0);
  CHECK(run_forked([&] { return ::truncate(rig.file.path().c_str(), 0); }) == 0);
  rig.arena.resume();
  CHECK(rig.is_intact());
}

TEST_CASE("a lease ends with the last tied byte, even if a child has its descriptor") {
  require_file_leases();
  FileRig rig;
  rig.load();
  rig.arena.pause();
  detail::FileDescriptor as_in_a_child;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    if (std::filesystem::read_symlink(entry) != rig.file.path()) continue;
    as_in_a_child = {::dup(std::stoi(entry.path().filename())), "duplicate"};
    break;
  }
  CHECK(::fcntl(as_in_a_child.get(), F_GETLEASE) == F_RDLCK);
  rig.arena.deallocate(std::move(rig.buffer).into_buffer().release());
  CHECK(opens_for_writing_at_once(rig.file));
}

TEST_CASE("more files than the process may open can be loaded, and all be overwritten at once") {
  require_file_leases();
  struct Restore {
    rlimit usual{};
    ~Restore() { ::setrlimit(RLIMIT_NOFILE, &usual); }
  } restore;
  REQUIRE(::getrlimit(RLIMIT_NOFILE, &restore.usual) == 0);
  const rlimit tight{128, restore.usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &tight) == 0);

  RealRig rig;
  std::list<TemporaryFile> files;
  std::vector<Buffer> buffers;
  for (std::size_t i = 0; i < 200; ++i) {
    buffers.push_back(rig.arena.allocate(1_KiB, "w"));
    rig.arena.load(buffers.back().data(), 1_KiB,
                   {files.emplace_back(pattern(1_KiB, i), leasable_name).path()});
  }
  CHECK(rig.arena.pause().saved_bytes < 200_KiB);
  std::vector<std::future<void>> writers;
  for (const TemporaryFile& file : files) {
    writers.push_back(
        std::async(std::launch::async, [&file] { std::filesystem::resize_file(file.path(), 0); }));
  }
  for (std::future<void>& writer : writers) writer.get();
  rig.arena.resume();
  for (std::size_t i = 0; i < buffers.size(); ++i) CHECK(holds(rig.gpu, buffers[i], i));
}

TEST_CASE("where a file can be cloned, no byte is copied, even for a writer who came first") {
  FileRig rig{{}, {}, "vmm-test"};
  if (!detail::InputFile{rig.file.path()}.clone("")) SKIP("TMPDIR cannot clone files");
  detail::FileDescriptor writer;
  if (GENERATE(false, true)) writer = {::open(rig.file.path().c_str(), O_RDWR | O_CLOEXEC), "open"};
  rig.load();
  CHECK(rig.arena.pause().saved_bytes == rig.page);
  overwrite_unnoticeably(rig.file, 3);
  CHECK(rig.arena.stats().backup_bytes + rig.arena.stats().disk_bytes == rig.page);
  rig.arena.resume();
  CHECK(rig.is_intact());

  const Buffer later = rig.arena.allocate(rig.in_file.size(), "later");
  rig.arena.load(later.data(), later.size(), {rig.file.path()});
  CHECK(holds(rig.gpu, later, 3));
}

}  // namespace
}  // namespace vmm::test
