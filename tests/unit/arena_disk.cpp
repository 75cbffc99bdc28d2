#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "support/child.hpp"
#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

/// A new directory on the file system that backups use by default.
class BackupFolder {
 public:
  explicit BackupFolder(const std::string& name = "vmm-test")
      : path_(TagOptions{}.directory + '/' + name + "-XXXXXX") {
    REQUIRE(::mkdtemp(path_.data()) != nullptr);
    path_ = std::filesystem::canonical(path_);
  }
  BackupFolder(const BackupFolder&) = delete;
  BackupFolder& operator=(const BackupFolder&) = delete;
  ~BackupFolder() { ::rmdir(path_.c_str()); }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] TagOptions options(Storage storage = Storage::disk) const {
    return {.storage = storage, .directory = path_};
  }

  /// This process's descriptors for files in the directory, as paths under /proc.
  [[nodiscard]] std::vector<std::filesystem::path> open_files() const {
    std::vector<std::filesystem::path> found;
    for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
      std::error_code closed;
      if (std::filesystem::read_symlink(entry, closed).parent_path() == path_) {
        found.push_back(entry);
      }
    }
    return found;
  }

 private:
  std::string path_;
};

TEST_CASE("a tag on disk takes no host memory and has one private file that bypasses the cache") {
  const BackupFolder folder{"vmm test \"%s\" \n*\xc3\xa9XXXXXX"};
  SmallRig rig{{.max_host_bytes = 0}};
  rig.arena.configure("a", folder.options());
  const Buffer large = rig.filled(5 * rig.window + 3, "a", 1);
  const Buffer small = rig.filled(256, "a", 2);
  rig.arena.pause();
  CHECK(rig.arena.stats().backup_bytes == 0);
  CHECK(rig.arena.stats().disk_bytes == in_host_pages(large.size()) + in_host_pages(256));
  CHECK(rig.arena.view_backup(small.data(), 1).empty());
  CHECK(rig.has_saved(small, 2));

  const auto files = folder.open_files();
  REQUIRE(files.size() == 1);
  const int fd = std::stoi(files[0].filename());
  struct stat status{};
  REQUIRE(::fstat(fd, &status) == 0);
  CHECK((status.st_mode & 077) == 0);
  CHECK(status.st_nlink == 0);
  CHECK((::fcntl(fd, F_GETFL) & O_DIRECT) != 0);
  CHECK((::fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0);

  rig.arena.resume();
  CHECK(holds(rig.gpu, large, 1));
  CHECK(holds(rig.gpu, small, 2));
  CHECK(rig.arena.stats().disk_bytes == 0);
  CHECK(comes_true([&] { return folder.open_files().empty(); }));
}

TEST_CASE("what exceeds the host cap spills to disk") {
  const BackupFolder folder;
  SmallRig rig{{.max_host_bytes = 2 * SmallRig::window + small::page}};
  rig.arena.configure("spills", folder.options(Storage::spill));
  const Buffer spills = rig.filled(3 * rig.window, "spills", 1);
  const Buffer stays = rig.filled(rig.window, "stays", 2);
  rig.arena.pause();
  CHECK(rig.arena.stats("stays").backup_bytes == rig.window);
  CHECK(rig.arena.stats("spills").backup_bytes == rig.window);
  CHECK(rig.arena.stats("spills").disk_bytes == 2 * rig.window);
  rig.arena.resume();
  CHECK(holds(rig.gpu, spills, 1));
  CHECK(holds(rig.gpu, stays, 2));
}

TEST_CASE("a damaged or truncated file is an error and never wrong data") {
  const BackupFolder folder;
  SmallRig rig;
  rig.arena.configure("a", folder.options());
  const Buffer buffer = rig.filled(2 * rig.page, "a", 1);
  rig.arena.pause();
  const Stats asleep = rig.arena.stats();
  const detail::FileDescriptor file{::open(folder.open_files().at(0).c_str(), O_RDWR), "open"};
  const Bytes good = pattern(buffer.size(), 1);
  const auto write = [&](const Bytes& bytes) {
    REQUIRE(::pwrite(file.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  };

  const off_t length = GENERATE(-1, 0, 4096, 5000);
  if (length < 0) {
    Bytes bad = good;
    bad.back() ^= std::byte{1};
    write(bad);
  } else {
    REQUIRE(::ftruncate(file.get(), length) == 0);
  }
  const char* const reason = length < 0 ? "is damaged" : "is truncated";
  CHECK_REFUSED(rig.arena.resume(), Cause::damaged, reason);
  CHECK_REFUSED(rig.backup_of(buffer.data(), 1), Cause::damaged, reason);
  CHECK(rig.arena.stats() == asleep);

  write(good);
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a directory that cannot be used fails the pause with everything resident") {
  const BackupFolder folder;
  SmallRig rig;
  const Buffer buffer = rig.filled(1000, "a", 1);
  const Stats before = rig.arena.stats();
  const auto pause_in = [&](const std::string& directory) {
    rig.arena.configure("a", {.storage = Storage::disk, .directory = directory});
    rig.arena.pause();
  };
  CHECK_REFUSED(pause_in(folder.path() + "/missing"), Cause::system, "/missing\"");
  CHECK_REFUSED(pause_in(""), Cause::system);
  CHECK_REFUSED(pause_in(folder.path() + '\0' + "more"), Cause::invalid_argument, "null");
  CHECK(rig.arena.stats() == before);
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("child: pause to a disk that is too small", "[.child]") {
  parent_socket();
  const BackupFolder folder;
  SmallRig rig;
  rig.arena.configure("disk", folder.options());
  const Buffer disk = rig.filled(rig.window, "disk", 1);
  const Buffer host = rig.filled(1000, "host", 2);
  const Stats before = rig.arena.stats();
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit tight{rig.window / 2, usual.rlim_max};

  REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  CHECK_OUT_OF(rig.arena.pause(), Resource::disk, folder.path().c_str());
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &usual) == 0);
  CHECK(rig.arena.stats() == before);
  CHECK(folder.open_files().empty());
  rig.arena.pause();
  CHECK(rig.has_saved(disk, 1));
  CHECK(rig.has_saved(host, 2));
}

TEST_CASE("a full disk fails the pause with everything resident and raises no signal") {
  CHECK_BLANK(Child{"child: pause to a disk that is too small"}.finish());
}

TEST_CASE("child: pause to disk and wait", "[.child]") {
  const int parent = parent_socket();
  SmallRig rig;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets a variable once tests run.
  rig.arena.configure("a", {.storage = Storage::disk, .directory = std::getenv("VMM_FOLDER")});
  const Buffer buffer = rig.arena.allocate(rig.page, "a");
  rig.arena.pause();
  send_number(parent, rig.arena.stats().disk_bytes);
  receive_number(parent);
}

TEST_CASE("a backup file never has a name that a killed process could leave behind") {
  const BackupFolder folder;
  const detail::FileDescriptor watch{::inotify_init1(IN_NONBLOCK | IN_CLOEXEC), "inotify"};
  REQUIRE(::inotify_add_watch(watch.get(), folder.path().c_str(), IN_CREATE) >= 0);
  Child child{"child: pause to disk and wait", {"VMM_FOLDER=" + folder.path()}};
  CHECK(receive_number(child.socket()) == small::page);
  child.kill();
  CHECK(std::filesystem::is_empty(folder.path()));

  const int probe = ::open(folder.path().c_str(), O_TMPFILE | O_RDWR, 0600);
  if (probe < 0) return;  // This file system cannot do without a name at first.
  ::close(probe);
  std::array<char, 4096> events{};
  CHECK(::read(watch.get(), events.data(), events.size()) < 0);
}

}  // namespace
}  // namespace vmm::test
