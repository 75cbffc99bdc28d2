#pragma once

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::detail {

inline std::string quoted_file(const std::string& path) { return "the file \"" + path + '"'; }

/// A user's file, open for reading. It is never mapped, since reading a mapping of a truncated file
/// ends the process with SIGBUS. Thread-safe.
class InputFile {
 public:
  /// Tells files apart, and a file from itself after a write. Renaming or deleting it changes none.
  struct Version {
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
    std::uint64_t size = 0;
    std::int64_t modified_seconds = 0;
    std::int64_t modified_nanoseconds = 0;

    friend bool operator==(const Version&, const Version&) = default;
  };

  explicit InputFile(const std::string& path) : name_(quoted_file(path)) {
    if (path.find('\0') != std::string::npos) {
      fail(Cause::invalid_argument, "the name of a file has a null character");
    }
    const std::string operation = "open " + name_;
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    file_ = {::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), operation.c_str()};
    struct stat status{};
    if (::fstat(file_.get(), &status) != 0) fail_system(errno, operation);
    if (!S_ISREG(status.st_mode)) fail(Cause::invalid_argument, name_ + " is not a regular file");
    version_ = version_of(status);
    changed_ = change_time_of(status);
    had_name_ = status.st_nlink != 0;
  }

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] int descriptor() const noexcept { return file_.get(); }
  /// When it was opened.
  [[nodiscard]] bool had_name() const noexcept { return had_name_; }

  /// The magic number of its file system; 0 if that is unknown.
  [[nodiscard]] std::uint32_t file_system() const noexcept {
    struct statfs status{};
    return ::fstatfs(file_.get(), &status) == 0 ? static_cast<std::uint32_t>(status.f_type) : 0;
  }
  [[nodiscard]] bool is_in_memory() const noexcept { return file_system() == TMPFS_MAGIC; }

  /// Where it is now, with links followed. Empty if that is unknown.
  [[nodiscard]] std::string directory() const {
    const std::string link = "/proc/self/fd/" + std::to_string(file_.get());
    std::string path(PATH_MAX, '\0');
    if (::readlink(link.c_str(), path.data(), path.size()) < 0) return {};
    return path.substr(0, path.rfind('/') + 1);
  }

  /// A file with no name that shares this one's storage, and that later writes do not reach. It is
  /// made beside this one, or else in `other_directory`. Empty if neither can be done.
  [[nodiscard]] std::optional<InputFile> clone(const std::string& other_directory) const {
    // Past this limit the kernel would not only refuse, but end the process with SIGXFSZ.
    if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && version_.size > limit.rlim_cur) {
      return std::nullopt;
    }
    if (std::optional<InputFile> copy = clone_into(directory())) return copy;
    return clone_into(other_directory);
  }

  /// For a clone: whether its original, opened again as `file`, is sure to have the same bytes. No
  /// user can set the time of a file's last change. But that clock is coarse, so a change in the
  /// tick in which the clone was made could hide another.
  [[nodiscard]] bool is_current_clone_of(const InputFile& file) const noexcept {
    return file.changed_ == original_changed_ && original_changed_ < changed_;
  }

  /// When it was opened.
  [[nodiscard]] const Version& version() const noexcept { return version_; }

  /// Also true if the system can no longer say, as for a file that its server has removed.
  [[nodiscard]] bool was_modified() const noexcept {
    struct stat status{};
    return ::fstat(file_.get(), &status) != 0 || version_of(status) != version_;
  }

  void read(std::uint64_t offset, std::span<std::byte> to) const {
    while (!to.empty()) {
      const ssize_t count = ::pread(file_.get(), to.data(), to.size(), static_cast<off_t>(offset));
      if (count < 0) {
        const int code = errno;
        if (code == EINTR) continue;
        fail_system(code, "read " + name_, to.size());
      }
      if (count == 0) {
        fail(Cause::damaged, name_ + " is truncated: it has no byte " + std::to_string(offset));
      }
      offset += static_cast<std::size_t>(count);
      to = to.subspan(static_cast<std::size_t>(count));
    }
  }

 private:
  using Time = std::pair<std::int64_t, std::int64_t>;  ///< Seconds and nanoseconds.

  /// FICLONE. Its header, <linux/fs.h>, clashes with <sys/mount.h> in some versions of glibc.
  static constexpr unsigned long clone_request = _IOW(0x94, 9, int);

  InputFile() = default;

  [[nodiscard]] std::optional<InputFile> clone_into(const std::string& directory) const {
    const int fd = ::open(directory.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd < 0) return std::nullopt;
    InputFile copy;
    copy.file_ = {fd, "create"};
    struct stat created{};
    struct stat cloned{};
    if (::fstat(fd, &created) != 0 || ::ioctl(fd, clone_request, file_.get()) != 0 ||
        ::fstat(fd, &cloned) != 0) {
      return std::nullopt;
    }
    copy.name_ = name_;
    copy.version_ = version_of(cloned);
    copy.changed_ = change_time_of(created);
    copy.original_changed_ = changed_;
    return copy;
  }

  static Time change_time_of(const struct stat& status) noexcept {
    return {status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
  }

  static Version version_of(const struct stat& status) noexcept {
    return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
            status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  std::string name_;
  FileDescriptor file_;
  Version version_;
  Time changed_;           // When it was opened; for a clone, when that was made.
  Time original_changed_;  // For a clone.
  bool had_name_ = false;
};

}  // namespace vmm::detail
