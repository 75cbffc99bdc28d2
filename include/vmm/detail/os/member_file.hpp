#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/file_space.hpp"
#include "vmm/detail/os/removed_files.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// A mapped file that one user's processes share, in which each member has a numbered slot. A
/// member holds a lock on its slot, which the kernel drops when the member dies. A forked child is
/// none.
class MemberFile {
 public:
  /// How hard a new member tries to be in one file with the others.
  enum class Joining {
    /// It finds them even if their file was removed, so every first member has to search /proc,
    /// which takes milliseconds.
    strict,
    /// It starts anew after a removal.
    best_effort,
  };

  struct Options {
    std::string path;
    std::string label;  ///< What errors call it.
    std::size_t size;
    std::size_t slots;
    Joining joining = Joining::strict;
    /// How long to wait for a process that is joining or leaving. Then the constructor throws,
    /// since that process may be stopped.
    std::chrono::milliseconds patience = std::chrono::seconds{joining == Joining::strict ? 30 : 1};
  };

  /// It runs while no other can join, and must not throw. The slot may have had another member.
  using SetUp = std::function<void(void* data, std::size_t slot, bool is_first)>;

  MemberFile(Options options, const SetUp& set_up) : options_(std::move(options)) {
    while (!try_to_join(set_up)) continue;
  }

  MemberFile(const MemberFile&) = delete;
  MemberFile& operator=(const MemberFile&) = delete;

  /// The last member removes the file.
  ~MemberFile() {
    ::munmap(data_, options_.size);
    remove_if_unused(probe_.get(), options_.path);
  }

  /// For a file whose last member ended without leaving. `fd` is the file at `path`.
  static void remove_if_unused(int fd, const std::string& path) noexcept {
    if (::flock(fd, LOCK_EX | LOCK_NB) != 0) return;
    const FileUnlock unlock{fd};
    if (!has_members(fd) && is_linked(fd)) ::unlink(path.c_str());
  }

  /// Whether there is such a file of this user's, and it has a living member.
  [[nodiscard]] static bool is_in_use(const std::string& path) noexcept {
    const FileDescriptor file{::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC)};
    return is_private(status_of(file.get())) && has_members(file.get());
  }

  [[nodiscard]] void* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t own_slot() const noexcept { return slot_; }

  /// It makes a system call, unless the slot is this member's.
  [[nodiscard]] bool is_taken(std::size_t slot) const noexcept {
    return slot == slot_ || lock(probe_.get(), F_OFD_GETLK, F_WRLCK, slot, 1) != F_UNLCK;
  }

  /// Calls `clear` if a slot has no member, and lets none take it meanwhile. It is for one thread
  /// at a time.
  template <class Clear>
  void clear_if_vacant(std::size_t slot, Clear clear) const noexcept {
    if (lock(probe_.get(), F_OFD_SETLK, F_WRLCK, slot, 1) < 0) return;
    clear();
    lock(probe_.get(), F_OFD_SETLK, F_UNLCK, slot, 1);
  }

 private:
  /// False if the file was removed meanwhile.
  bool try_to_join(const SetUp& set_up) {
    const FileDescriptor file = open_own_file();
    const FileUnlock unlock = keep_others_out(file);
    probe_ = open_own_file();
    if (!is_linked(file.get())) return false;
    const bool is_first = !has_members(file.get());
    if (is_first && options_.joining == Joining::strict && join_removed_file(file, set_up)) {
      ::unlink(options_.path.c_str());
      return true;
    }
    if (const int code = allocate_file_space(file.get(), 0, static_cast<off_t>(options_.size));
        code != 0) {
      if (is_first) ::unlink(options_.path.c_str());
      fail_here(code);
    }
    take_slot(file);
    set_up(data_, slot_, is_first);
    // Whoever came after a removal may have searched before this member could be found.
    if (!is_first || is_linked(file.get())) return true;
    ::munmap(data_, options_.size);
    return false;
  }

  /// A removed file cannot get its name back, so it is opened through a member's descriptor.
  bool join_removed_file(const FileDescriptor& named, const SetUp& set_up) {
    const std::string name = options_.path.substr(options_.path.rfind('/') + 1);
    for (const std::string& link : find_removed_files(name)) {
      const FileDescriptor file = open_if_present(link);
      FileDescriptor probe = open_if_present(link);
      const struct stat status = status_of(file.get());
      const bool is_ours = is_private(status) && status.st_nlink == 0 &&
                           status.st_dev == status_of(named.get()).st_dev &&
                           status.st_ino == status_of(probe.get()).st_ino &&
                           std::cmp_equal(status.st_size, options_.size);
      if (!is_ours || !has_members(file.get())) continue;
      const FileUnlock unlock = keep_others_out(file);
      take_slot(file);
      probe_ = std::move(probe);
      set_up(data_, slot_, false);
      return true;
    }
    return false;
  }

  void take_slot(const FileDescriptor& file) {
    for (slot_ = 0; lock(file.get(), F_OFD_SETLK, F_WRLCK, slot_, 1) < 0;) {
      if (++slot_ == options_.slots) fail(Cause::invalid_state, described() + " has no slot left");
    }
    // The mapping now keeps the lock. Unlike a descriptor, it is not passed on to forked children,
    // who would keep a dead parent's slot taken.
    data_ = ::mmap(nullptr, options_.size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (data_ == MAP_FAILED) fail_here();
    ::madvise(data_, options_.size, MADV_DONTFORK);
  }

  [[nodiscard]] std::string described() const { return options_.label + " at " + options_.path; }

  [[noreturn]] void fail_here(int code = errno) const {
    if (code == ENOSPC || code == EDQUOT) {
      const std::string folder = options_.path.substr(0, options_.path.rfind('/'));
      throw OutOfMemory(Resource::host, "open " + described() + " (" + folder + " is full)",
                        options_.size, 0, code);
    }
    fail_system(code, "open " + described());
  }

  [[nodiscard]] FileDescriptor open_own_file() const {
    const int fd = ::open(options_.path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0) fail_here();
    FileDescriptor file{fd, "open"};
    if (!is_private(status_of(fd))) {
      fail(Cause::invalid_state, described() + " is not private to this user");
    }
    return file;
  }

  /// Empty if the member has closed it or has ended.
  [[nodiscard]] FileDescriptor open_if_present(const std::string& link) const {
    const int fd = ::open(link.c_str(), O_RDWR | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) fail_here();
    return FileDescriptor{fd};
  }

  /// No other can join or remove the file until the result is destroyed.
  [[nodiscard]] FileUnlock keep_others_out(const FileDescriptor& file) const {
    using std::chrono::microseconds;
    // The sleeps are added up. A clock would run on while this process is stopped with the other.
    microseconds waited{0};
    while (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EINTR) continue;
      if (errno != EWOULDBLOCK) fail_here();
      if (waited >= options_.patience) {
        fail(Cause::timed_out, described() + " is locked by a process that may be stopped");
      }
      const microseconds nap = std::clamp(waited / 8, microseconds{100}, microseconds{5000});
      std::this_thread::sleep_for(nap);
      waited += nap;
    }
    return {file.get()};
  }

  /// All zeros after a failure.
  static struct stat status_of(int fd) noexcept {
    struct stat status{};
    ::fstat(fd, &status);
    return status;
  }

  static bool is_private(const struct stat& status) noexcept {
    return S_ISREG(status.st_mode) && status.st_uid == ::geteuid() && (status.st_mode & 077U) == 0;
  }

  static bool is_linked(int fd) noexcept { return status_of(fd).st_nlink != 0; }
  static bool has_members(int fd) noexcept {
    return lock(fd, F_OFD_GETLK, F_WRLCK, 0, 0) != F_UNLCK;
  }

  /// Returns the lock's type after the call, or -1. A count of 0 stands for all.
  static int lock(int fd, int command, short type, std::size_t first, std::size_t count) noexcept {
    struct flock range{};
    range.l_type = type;
    range.l_start = static_cast<off_t>(first);
    range.l_len = static_cast<off_t>(count);
    return ::fcntl(fd, command, &range) == 0 ? range.l_type : -1;
  }

  Options options_;
  FileDescriptor probe_;  // It holds no slot, so it sees this member's lock too.
  void* data_ = nullptr;
  std::size_t slot_ = 0;
};

}  // namespace vmm::detail
