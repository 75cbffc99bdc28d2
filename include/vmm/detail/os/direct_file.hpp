#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::detail {

/// Direct I/O needs addresses, offsets and sizes that are multiples of this.
inline constexpr std::size_t direct_io_alignment = 4_KiB;

/// A file with no name, which only this user could have opened and which goes when the process
/// does. It bypasses the page cache, and takes all its space at once where the file system can.
class DirectFile {
 public:
  DirectFile(std::string directory, std::size_t size) : directory_(std::move(directory)) {
    const int fd = open_unnamed();
    if (fd < 0) fail_with(errno, "create", size);
    file_ = {fd, "create"};
    if (::fcntl(fd, F_SETFL, O_DIRECT) != 0) fail_with(errno, "use direct I/O on", size);
    // Asking first spares everyone else a moment with a full disk.
    if (size > free_bytes().value_or(size)) fail_with(ENOSPC, "allocate", size);
    // Past this limit the kernel would not only refuse, but end the process with SIGXFSZ.
    if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
      fail_with(EFBIG, "allocate", size);
    }
    if (size != 0) preallocate(size);
  }

  void write(std::size_t offset, std::span<const std::byte> bytes) const {
    transfer(::pwrite, "write", offset, bytes);
  }
  void read(std::size_t offset, std::span<std::byte> bytes) const {
    transfer(::pread, "read", offset, bytes);
  }

  /// Where the file system cannot do this, the space comes back with the whole file.
  void punch_hole(Range range) const noexcept {
    ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(range.begin), static_cast<off_t>(range.size()));
  }

  [[nodiscard]] const std::string& directory() const noexcept { return directory_; }
  [[nodiscard]] std::string name() const { return "a backup file in \"" + directory_ + '"'; }

 private:
  /// Only where the file system has no `O_TMPFILE` does the file have a name, for a moment.
  [[nodiscard]] int open_unnamed() const {
    if (directory_.find('\0') != std::string::npos) {
      fail(Cause::invalid_argument, "the name of the directory for backups has a null character");
    }
    int fd = ::open(directory_.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return fd;
    std::string path = directory_ + "/vmm-XXXXXX";
    fd = ::mkostemp(path.data(), O_CLOEXEC);
    if (fd >= 0) ::unlink(path.c_str());
    return fd;
  }

  /// NFSv3 and most FUSE file systems cannot do this, and then a full disk fails a write instead.
  /// `posix_fallocate` would write a byte to each block there, which direct I/O refuses.
  void preallocate(std::size_t size) const {
    while (::fallocate(file_.get(), 0, 0, static_cast<off_t>(size)) != 0) {
      if (errno == EOPNOTSUPP || errno == ENOSYS) return;
      if (errno != EINTR) fail_with(errno, "allocate", size);
    }
  }

  template <class Call, class Byte>
  void transfer(Call call, const char* verb, std::size_t offset, std::span<Byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count =
          call(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_with(errno, verb, bytes.size());
      const auto moved = static_cast<std::size_t>(count);
      if (moved == 0 || moved % direct_io_alignment != 0)
        fail(Cause::damaged, name() + " is truncated");
      offset += moved;
      bytes = bytes.subspan(moved);
    }
  }

  /// Empty if the file system does not say.
  [[nodiscard]] std::optional<std::size_t> free_bytes() const noexcept {
    struct statvfs status{};
    if (::fstatvfs(file_.get(), &status) != 0 || status.f_blocks == 0) return std::nullopt;
    return status.f_bavail * status.f_frsize;
  }

  [[noreturn]] void fail_with(int code, const char* verb, std::size_t bytes) const {
    const std::string operation = verb + (' ' + name());
    if (code == ENOSPC || code == EDQUOT || code == EFBIG) {
      throw OutOfMemory(Resource::disk, operation, bytes,
                        code == ENOSPC ? free_bytes().value_or(0) : 0, code);
    }
    fail_system(code, operation, bytes);
  }

  std::string directory_;
  FileDescriptor file_;
};

}  // namespace vmm::detail
