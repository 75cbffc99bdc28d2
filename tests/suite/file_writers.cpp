// Writers who come for a file that backs a tag.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include "suite/file_rig.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a leased file backs its tag without a copy, time after time") {
  require_file_leases();
  FileRig rig;
  rig.load();
  for (int cycle = 0; cycle < 3; ++cycle) {
    CHECK(rig.arena.pause().saved_bytes == rig.page);
    const std::ifstream reader{rig.file.path()};
    CHECK(rig.arena.stats().backup_bytes == rig.page);
    rig.arena.resume();
    CHECK(rig.is_intact());
  }
}

TEST_CASE("a resume gives the old bytes whenever and however the file is written to", "[slow]") {
  require_file_leases();
  const Contents contents = GENERATE(Contents::keep, Contents::frozen);
  const std::string how = GENERATE("same size and time", "truncate", "open with O_TRUNC");
  const std::string when =
      GENERATE("load", "awake", "before_unmap", "pause", "paused", "released", "resume", "resumed");
  CAPTURE(contents, how, when);
  std::string stage = "load";
  std::function<void(const std::string&)> at;
  FileRig rig{{.contents = contents, .before_unmap = [&] { at("before_unmap"); }},
              {.on_progress = [&](std::size_t, std::size_t) { at(stage); }}};
  int writes = 0;
  at = [&](const std::string& now) {
    if (now != when) return;
    for (int twice = 0; twice < 2; ++twice, ++writes) {
      if (how == "truncate") {
        std::filesystem::resize_file(rig.file.path(), 7);
      } else if (how == "open with O_TRUNC") {
        std::ofstream{rig.file.path()} << "other";
      } else {
        overwrite_unnoticeably(rig.file, 3);
      }
    }
  };
  if (when == "load") {
    rig.arena.load_all(std::vector<LoadRange>{
        {byte_at(rig.buffer.data(), rig.page), 2 * rig.page, {rig.file.path(), 2 * rig.page + 9}},
        {byte_at(rig.buffer.data(), 3 * rig.page), 2 * rig.page, {rig.file.path(), 1}}});
  } else {
    rig.load();
  }
  at("awake");
  for (int cycle = 0; cycle < 2; ++cycle) {
    stage = "pause";
    if (when == "released") rig.arena.release("w", 2 * rig.page);
    at("released");
    rig.arena.pause();
    at("paused");
    CHECK(same_bytes(rig.backup_of(rig.buffer.data(), rig.buffer.size()), rig.expected()));
    stage = "resume";
    rig.arena.resume();
    CHECK(rig.is_intact());
    at("resumed");
  }
  CHECK(writes != 0);
}

TEST_CASE("a writer on another thread never spoils a pause or a resume") {
  require_file_leases();
  const int cycles_before_writer = GENERATE(0, 1, 2, 3, 4, 5);
  FileRig rig;
  rig.load();
  std::future<void> writer;
  for (int call = 0; call < 8; ++call) {
    if (call == cycles_before_writer) {
      writer = std::async(std::launch::async, [&] { overwrite_unnoticeably(rig.file, 3); });
    }
    call % 2 == 0 ? rig.arena.pause() : rig.arena.resume();
  }
  writer.get();
  CHECK(rig.is_intact());
}

TEST_CASE("a rescue copy is counted, holds only what is needed, and goes with the resume") {
  require_file_leases();
  const std::string where = GENERATE("host", "disk", "disk because of the cap");
  CAPTURE(where);
  FileRig rig{{.storage = where == "disk" ? Storage::disk : Storage::host}};
  rig.load();
  rig.arena.pause();
  if (where == "disk because of the cap") rig.arena.set_max_host_bytes(rig.page);
  const Stats before = rig.arena.stats();
  overwrite_unnoticeably(rig.file, 3);
  const Stats after = rig.arena.stats();
  CHECK(after.backup_bytes - before.backup_bytes == (where == "host" ? 4 * rig.page : 0));
  CHECK(after.disk_bytes - before.disk_bytes == (where == "host" ? 0 : 4 * rig.page));
  CHECK(rig.arena.host_bytes() == after.backup_bytes);

  rig.arena.resume();
  CHECK(rig.is_intact());
  rig.arena.drop_backups();
  CHECK(rig.arena.host_bytes() + rig.arena.stats().backup_bytes + rig.arena.stats().disk_bytes ==
        0);
}

TEST_CASE("nothing is copied for a writer while the tag is awake") {
  require_file_leases();
  FileRig rig;
  rig.load();
  overwrite_unnoticeably(rig.file, 3);
  CHECK(rig.arena.host_bytes() + rig.arena.stats().disk_bytes == 0);
  CHECK(rig.arena.pause().saved_bytes == 5 * rig.page);
}

TEST_CASE("rather than lose the bytes, a rescue copy goes beyond the cap on host memory") {
  require_file_leases();
  FileRig rig{{.directory = "/no/such/directory"}};
  rig.load();
  rig.arena.pause();
  rig.arena.set_max_host_bytes(rig.page);
  overwrite_unnoticeably(rig.file, 3);
  CHECK(rig.arena.stats().backup_bytes == 5 * rig.page);
  rig.arena.resume();
  CHECK(rig.is_intact());
}

TEST_CASE("a writer that will not wait is refused at first, and loses the tag nothing") {
  require_file_leases();
  FileRig rig;
  rig.load();
  rig.arena.pause();
  int fd = -1;
  CHECK(comes_true([&] {
    if (fd < 0) fd = ::open(rig.file.path().c_str(), O_WRONLY | O_NONBLOCK | O_TRUNC | O_CLOEXEC);
    return fd >= 0 || errno != EWOULDBLOCK;
  }));
  const detail::FileDescriptor opened{fd, "open"};
  CHECK(std::filesystem::is_empty(rig.file.path()));
  rig.arena.resume();
  CHECK(rig.is_intact());
}

TEST_CASE("a descriptor or a mapping from before the load cannot change what a resume gives") {
  const bool maps = GENERATE(false, true);
  FileRig rig{{}, {}, GENERATE(as<std::string>{}, leasable_name, "vmm-test")};
  detail::FileDescriptor writer{::open(rig.file.path().c_str(), O_RDWR | O_CLOEXEC), "open"};
  const std::size_t size = rig.in_file.size();
  void* mapping = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, writer.get(), 0);
  REQUIRE(mapping != MAP_FAILED);
  maps ? static_cast<void>(writer = {}) : static_cast<void>(::munmap(mapping, size));
  rig.load();
  rig.arena.pause();
  if (maps) {
    std::memset(mapping, 0, size);
    ::munmap(mapping, size);
  } else {
    CHECK(::pwrite(writer.get(), pattern(size, 3).data(), size, 0) == std::ssize(rig.in_file));
  }
  rig.arena.resume();
  CHECK(rig.is_intact());
}

TEST_CASE("a memfd gets an ordinary backup, unless it is declared immutable") {
  const bool immutable = GENERATE(false, true);
  RealRig rig;
  const Bytes bytes = pattern(rig.page, 1);
  const detail::FileDescriptor file{::memfd_create("weights", MFD_CLOEXEC), "create"};
  REQUIRE(::write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  const Buffer buffer = rig.arena.allocate(rig.page, "w");
  rig.arena.load(buffer.data(), rig.page,
                 {.path = "/proc/self/fd/" + std::to_string(file.get()), .immutable = immutable});
  CHECK(rig.arena.pause().saved_bytes == (immutable ? 0 : rig.page));
  if (!immutable) CHECK(::ftruncate(file.get(), 0) == 0);
  rig.arena.resume();
  CHECK(rig.has(buffer, bytes));
}

TEST_CASE("a load from a file that cannot be protected fails if the file changes under it") {
  std::function<void()> on_progress;
  FileRig rig{{}, {.on_progress = [&](std::size_t done, std::size_t total) {
                if (done == total) on_progress();
              }}};
  const detail::FileDescriptor writer{::open(rig.file.path().c_str(), O_RDWR | O_CLOEXEC), "open"};
  on_progress = [&] { rig.file.overwrite(rig.in_file.size(), pattern(10, 3)); };
  rig.load();
  CHECK(rig.is_intact());
  on_progress = [&] { rig.file.overwrite(0, pattern(rig.in_file.size(), 3)); };
  CHECK_REFUSED(rig.load(), Cause::damaged, "has changed");
}

TEST_CASE("each arena and tag keeps the bytes that it loaded from one file") {
  require_file_leases();
  FileRig rig;
  RealRig other;
  rig.load();
  const auto load = [&](RealRig& to, const char* tag) {
    Buffer buffer = to.arena.allocate(rig.page, tag);
    to.arena.load(buffer.data(), rig.page, {rig.file.path()});
    CHECK(to.arena.pause(tag).saved_bytes == 0);
    return buffer;
  };
  const Buffer in_other_tag = load(rig, "old");
  const Buffer in_other_arena = load(other, "old");
  overwrite_unnoticeably(rig.file, 3);
  const Buffer second_version = load(rig, "new");
  overwrite_unnoticeably(rig.file, 4);

  rig.arena.pause();
  rig.arena.resume();
  other.arena.resume();
  CHECK(rig.is_intact());
  CHECK(rig.has(in_other_tag, slice(rig.in_file, 0, rig.page)));
  CHECK(other.has(in_other_arena, slice(rig.in_file, 0, rig.page)));
  CHECK(rig.has(second_version, slice(pattern(rig.in_file.size(), 3), 0, rig.page)));
}

}  // namespace
}  // namespace vmm::test
