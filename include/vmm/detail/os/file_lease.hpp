#pragma once

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/types.h>

#include <csignal>
#include <cstdint>

#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/input_file.hpp"

namespace vmm::detail {

/// What the kernel sends when a writer waits for a file lease. It goes to one thread, which has it
/// blocked. No handler is installed, and by default this signal is ignored.
inline constexpr int lease_signal = SIGURG;

/// Whether a read lease, if it is granted, keeps out every writer. It does not on a network or FUSE
/// file system, whose files change elsewhere. Nor does it on overlayfs or for a memfd, where it is
/// granted although a writable mapping exists.
[[nodiscard]] inline bool lease_stops_all_writers(const InputFile& file) noexcept {
  constexpr std::uint32_t xfs = 0x58465342;
  constexpr std::uint32_t bcachefs = 0xca451a4e;
  constexpr std::uint32_t zfs = 0x2fc12fc1;
  switch (file.file_system()) {
    case EXT4_SUPER_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case xfs:
    case bcachefs:
    case zfs: return true;
    case TMPFS_MAGIC: return file.had_name();
    default: return false;
  }
}

/// Whether the format of its file system has no way to change a file.
[[nodiscard]] inline bool is_in_read_only_image(const InputFile& file) noexcept {
  constexpr std::uint32_t erofs = 0xe0f5e1e2;
  const std::uint32_t type = file.file_system();
  return type == SQUASHFS_MAGIC || type == erofs;
}

/// A read lease (`F_SETLEASE`). Whoever opens the file for writing, or truncates it, waits until
/// the lease is released, but at most for /proc/sys/fs/lease-break-time.
class FileLease {
 public:
  /// `fd` must outlive this.
  explicit FileLease(int fd) noexcept : fd_(fd) {}
  FileLease(const FileLease&) = delete;
  FileLease& operator=(const FileLease&) = delete;
  /// Closing the descriptor would not release it, while a forked child has a copy.
  ~FileLease() { unlock(); }

  /// Fails unless this user owns the file, or has CAP_LEASE, and nobody has it open for writing.
  /// The signal is directed first, or else it would go to the whole process.
  [[nodiscard]] bool take(pid_t notified_thread) const noexcept {
    const f_owner_ex owner{F_OWNER_TID, notified_thread};
    return ::fcntl(fd_, F_SETSIG, lease_signal) == 0 && ::fcntl(fd_, F_SETOWN_EX, &owner) == 0 &&
           ::fcntl(fd_, F_SETLEASE, F_RDLCK) == 0;
  }

  /// Whether the descriptor has a lease for which no writer has asked.
  [[nodiscard]] static bool is_unbroken(int fd) noexcept {
    return ::fcntl(fd, F_GETLEASE) == F_RDLCK;
  }

  /// A forked child would unlock its parent's.
  void unlock() const noexcept {
    if (Process::is(process_)) ::fcntl(fd_, F_SETLEASE, F_UNLCK);
  }

 private:
  const int fd_;
  const Process::Generation process_ = Process::generation();
};

}  // namespace vmm::detail
