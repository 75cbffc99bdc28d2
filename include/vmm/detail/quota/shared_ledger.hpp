#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/file_space.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// The account behind a named quota: a file in /dev/shm with one counter for each member.
///
/// A member holds a lock on its counter, which the kernel drops when the member dies, and only
/// locked counters count. Every update is one atomic operation. So a process can be killed at any
/// instant, and nothing needs repair.
class SharedLedger {
 public:
  /// The first member sets the limit; later ones adopt it.
  SharedLedger(std::string_view name, std::size_t limit) : path_(path_of(name)) {
    const FileDescriptor file = open_locked();
    const FileUnlock unlock{file.get()};
    probe_ = open_own_file();
    const bool first = !is_locked(0, slots);
    if (const int code = allocate_file_space(file.get(), 0, sizeof(Page)); code != 0) {
      if (first) ::unlink(path_.c_str());
      fail_here(code);
    }
    while (slot_ < slots && lock(file.get(), F_OFD_SETLK, slot_, 1) < 0) ++slot_;
    if (slot_ == slots) fail(Cause::invalid_state, "the quota at " + path_ + " has no slot left");

    // The mapping now keeps the lock. Unlike a descriptor, it is not passed on to forked children,
    // who would keep a dead parent's share alive.
    void* page = ::mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (page == MAP_FAILED) fail_here();
    ::madvise(page, sizeof(Page), MADV_DONTFORK);
    page_ = static_cast<Page*>(page);
    page_->used[slot_] = 0;
    if (first) page_->limit = limit;
  }

  SharedLedger(const SharedLedger&) = delete;
  SharedLedger& operator=(const SharedLedger&) = delete;

  /// The last member removes the file.
  ~SharedLedger() {
    ::munmap(page_, sizeof(Page));
    if (::flock(probe_.get(), LOCK_EX | LOCK_NB) != 0) return;
    const FileUnlock unlock{probe_.get()};
    if (!is_locked(0, slots) && is_linked(probe_.get())) ::unlink(path_.c_str());
  }

  [[nodiscard]] std::atomic<std::size_t>& limit() const noexcept { return page_->limit; }

  [[nodiscard]] std::size_t used() const noexcept {
    std::size_t total = 0;
    for (std::size_t slot = 0; slot < slots; ++slot) {
      const std::size_t share = page_->used[slot];
      if (share != 0 && (slot == slot_ || is_locked(slot, 1))) total += share;
    }
    return total;
  }

  /// Counts the bytes first, and keeps them only if nobody else was granted any meanwhile.
  [[nodiscard]] bool try_charge(std::size_t bytes) noexcept {
    while (true) {
      std::uint64_t grants = page_->grants;
      if (bytes > excess(page_->limit, used())) return false;
      page_->used[slot_] += bytes;
      if (page_->grants.compare_exchange_strong(grants, grants + 1)) return true;
      refund(bytes);
    }
  }

  void refund(std::size_t bytes) noexcept { page_->used[slot_] -= bytes; }

 private:
  static constexpr std::size_t slots = 510;

  /// All zeros is a valid state. A change of layout needs a new number in `path_of`.
  struct Page {
    std::atomic<std::size_t> limit;
    std::atomic<std::uint64_t> grants;
    std::array<std::atomic<std::size_t>, slots> used;
  };

  /// The name is spelled in hexadecimal, so that no text in it can act as a path.
  static std::string path_of(std::string_view name) {
    if (name.empty() || name.size() > 100) {
      fail(Cause::invalid_argument, "a quota's name must have 1 to 100 bytes");
    }
    constexpr std::string_view digits = "0123456789abcdef";
    std::string path = "/dev/shm/vmm-quota-1-" + std::to_string(::geteuid()) + "-";
    for (const char c : name) {
      path += digits[static_cast<unsigned char>(c) / 16U];
      path += digits[static_cast<unsigned char>(c) % 16U];
    }
    return path;
  }

  [[noreturn]] void fail_here(int code = errno) const {
    if (code == ENOSPC || code == EDQUOT) {
      throw OutOfMemory(Resource::host, "open the quota at " + path_ + " (/dev/shm is full)",
                        sizeof(Page), 0, code);
    }
    fail_system(code, "open the quota at " + path_);
  }

  [[nodiscard]] FileDescriptor open_own_file() const {
    const int fd = ::open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0) fail_here();
    FileDescriptor file{fd, "open"};
    struct stat status{};
    if (::fstat(fd, &status) != 0) fail_here();
    if (!S_ISREG(status.st_mode) || status.st_uid != ::geteuid() || (status.st_mode & 077U) != 0) {
      fail(Cause::invalid_state, "the quota at " + path_ + " is not private to this user");
    }
    return file;
  }

  /// Opens the file and keeps others from joining or removing it.
  [[nodiscard]] FileDescriptor open_locked() const {
    while (true) {
      FileDescriptor file = open_own_file();
      const int result = ::flock(file.get(), LOCK_EX);
      if (result != 0 && errno != EINTR) fail_here();
      if (result == 0 && is_linked(file.get())) return file;
    }
  }

  static bool is_linked(int fd) noexcept {
    struct stat status{};
    return ::fstat(fd, &status) == 0 && status.st_nlink != 0;
  }

  /// Returns the lock's type after the call, or -1.
  static int lock(int fd, int command, std::size_t first, std::size_t count) noexcept {
    struct flock range{};
    range.l_type = F_WRLCK;
    range.l_start = static_cast<off_t>(first);
    range.l_len = static_cast<off_t>(count);
    return ::fcntl(fd, command, &range) == 0 ? range.l_type : -1;
  }

  [[nodiscard]] bool is_locked(std::size_t first, std::size_t count) const noexcept {
    return lock(probe_.get(), F_OFD_GETLK, first, count) != F_UNLCK;
  }

  std::string path_;
  FileDescriptor probe_;
  Page* page_ = nullptr;
  std::size_t slot_ = 0;
};

}  // namespace vmm::detail
