#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cerrno>

namespace vmm::detail {

/// Makes sure that part of a file has storage, so that using a mapping of it cannot raise SIGBUS.
/// Returns an `errno`, or 0. Beyond `RLIMIT_FSIZE` that is EFBIG, and no SIGXFSZ is raised.
[[nodiscard]] inline int allocate_file_space(int fd, off_t offset, off_t size) noexcept {
  const off_t end = offset + size;
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(end) > limit.rlim_cur) {
    struct stat status{};
    if (::fstat(fd, &status) != 0 || status.st_size < end) return EFBIG;  // Only growth is limited.
  }
  int code = EINTR;
  while (code == EINTR) code = ::posix_fallocate(fd, offset, size);
  return code;
}

}  // namespace vmm::detail
