#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "vmm/error.hpp"

namespace vmm::detail {

class FileDescriptor {
 public:
  FileDescriptor() = default;
  /// Empty if `fd` is negative.
  explicit FileDescriptor(int fd) noexcept : fd_(fd) {}
  /// Adopts what a system call returned, or throws its `errno`.
  FileDescriptor(int result, const char* operation) : fd_(result) {
    if (result < 0) {
      const int code = errno;
      fail_system(code, operation);
    }
  }
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }
  [[nodiscard]] int release() noexcept { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

/// Ends an `flock`. Closing the descriptor would not, while a mapping or a forked child has the
/// file.
struct FileUnlock {
  int fd;
  ~FileUnlock() { ::flock(fd, LOCK_UN); }
};

}  // namespace vmm::detail
