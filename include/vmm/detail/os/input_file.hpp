#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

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
  static Version version_of(const struct stat& status) noexcept {
    return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
            status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  std::string name_;
  FileDescriptor file_;
  Version version_;
};

}  // namespace vmm::detail
