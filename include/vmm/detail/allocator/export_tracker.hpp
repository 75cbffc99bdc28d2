#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::detail {

/// Knows whether any process still has an export of a buffer. Each export carries a token: an open
/// file with a shared lock, which the system ends when the last descriptor or mapping of it goes.
class ExportTracker {
 public:
  [[nodiscard]] FileDescriptor make_token() {
    if (file_.get() < 0) file_ = {::memfd_create("vmm_exports", MFD_CLOEXEC), "export"};
    // Opened again, since a lock belongs to one opening of a file, which duplicates share.
    const std::string path = "/proc/self/fd/" + std::to_string(file_.get());
    FileDescriptor token{::open(path.c_str(), O_RDONLY | O_CLOEXEC), "export"};
    struct flock lock = lock_of(F_RDLCK);
    if (::fcntl(token.get(), F_OFD_SETLK, &lock) != 0) fail_system(errno, "export");
    was_exported_ = true;
    return token;
  }

  [[nodiscard]] bool is_exported() {
    if (file_.get() < 0) return false;
    struct flock lock = lock_of(F_WRLCK);
    if (::fcntl(file_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK) return true;
    file_ = {};
    return false;
  }

  /// Whether a token has been made since the last call.
  [[nodiscard]] bool forget() noexcept { return std::exchange(was_exported_, false); }

 private:
  static struct flock lock_of(short type) noexcept {
    struct flock lock = {};
    lock.l_type = type;
    return lock;
  }

  FileDescriptor file_;
  bool was_exported_ = false;
};

}  // namespace vmm::detail
