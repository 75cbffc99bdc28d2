#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/coding/digest.hpp"
#include "vmm/detail/arithmetic.hpp"
#include "vmm/detail/file_descriptor.hpp"
#include "vmm/detail/range.hpp"

namespace vmm::detail {

/// Direct I/O needs addresses, offsets and sizes that are multiples of this.
inline constexpr std::size_t disk_block = 4_KiB;

/// A file with no name, which only this user could have opened and which goes when the process
/// does. It bypasses the page cache, and all its space is taken at once.
class DiskFile {
 public:
  DiskFile(std::string directory, std::size_t size) : directory_(std::move(directory)) {
    const int fd = open_nameless();
    if (fd < 0) fail_with(errno, "create", size);
    file_ = {fd, "create"};
    if (::fcntl(fd, F_SETFL, O_DIRECT) != 0) fail_with(errno, "use direct I/O on", size);
    // Asking first spares everyone else a moment with a full disk.
    if (size > free_bytes()) fail_with(ENOSPC, "allocate", size);
    // Past this limit the kernel would not only refuse, but end the process with SIGXFSZ.
    if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
      fail_with(EFBIG, "allocate", size);
    }
    if (const int code = ::posix_fallocate(fd, 0, static_cast<off_t>(size)); code != 0) {
      fail_with(code, "allocate", size);
    }
  }

  void write(std::size_t offset, std::span<const std::byte> bytes) const {
    transfer(::pwrite, "write", offset, bytes);
  }
  void read(std::size_t offset, std::span<std::byte> bytes) const {
    transfer(::pread, "read", offset, bytes);
  }

  /// Where the file system cannot do this, the space comes back with the whole file.
  void give_back(Range range) const noexcept {
    ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(range.begin), static_cast<off_t>(range.size()));
  }

  [[nodiscard]] std::string name() const { return "a backup file in \"" + directory_ + '"'; }

 private:
  /// Only where the file system has no `O_TMPFILE` does the file have a name, for a moment.
  [[nodiscard]] int open_nameless() const {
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

  template <class Call, class Byte>
  void transfer(Call call, const char* verb, std::size_t offset, std::span<Byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count =
          call(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_with(errno, verb, bytes.size());
      const auto moved = static_cast<std::size_t>(count);
      if (moved == 0 || moved % disk_block != 0) fail(Cause::damaged, name() + " is truncated");
      offset += moved;
      bytes = bytes.subspan(moved);
    }
  }

  [[nodiscard]] std::size_t free_bytes() const noexcept {
    struct statvfs status{};
    return ::fstatvfs(file_.get(), &status) == 0 ? status.f_bavail * status.f_frsize : 0;
  }

  [[noreturn]] void fail_with(int code, const char* verb, std::size_t bytes) const {
    const std::string operation = verb + (' ' + name());
    if (code == ENOSPC || code == EDQUOT || code == EFBIG) {
      throw OutOfMemory(Resource::disk, operation, bytes, code == ENOSPC ? free_bytes() : 0, code);
    }
    fail_system(code, operation, bytes);
  }

  std::string directory_;
  FileDescriptor file_;
};

/// A part of a file, with checksums of what was written to it. Buffers must be aligned, with room
/// for whole blocks.
class DiskExtent {
 public:
  DiskExtent(std::shared_ptr<const DiskFile> file, Range range) noexcept
      : file_(std::move(file)), range_(range) {}
  DiskExtent(const DiskExtent&) = delete;
  DiskExtent& operator=(const DiskExtent&) = delete;
  ~DiskExtent() { file_->give_back(range_); }

  [[nodiscard]] std::size_t size() const noexcept { return range_.size(); }

  void write(std::span<const std::byte> bytes, const DigestKey& key) {
    checksums_ = checksums_of(bytes, key);
    file_->write(range_.begin, {bytes.data(), round_up(bytes.size(), disk_block)});
  }

  void read(std::span<std::byte> bytes, const DigestKey& key) const {
    file_->read(range_.begin, {bytes.data(), round_up(bytes.size(), disk_block)});
    if (checksums_of(bytes, key) != checksums_) {
      fail(Cause::damaged, file_->name() + " is damaged: its checksum differs");
    }
  }

 private:
  static std::vector<Digest> checksums_of(std::span<const std::byte> bytes, const DigestKey& key) {
    std::vector<Digest> sums;
    for (std::size_t at = 0; at < bytes.size(); at += frame_bytes) {
      sums.push_back(digest_of(key, bytes.subspan(at, std::min(frame_bytes, bytes.size() - at))));
    }
    return sums;
  }

  std::shared_ptr<const DiskFile> file_;
  Range range_;
  std::vector<Digest> checksums_;
};

}  // namespace vmm::detail
