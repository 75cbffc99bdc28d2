#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "common/channel.hpp"
#include "common/registry.hpp"

namespace vmm::run {

/// This process's own entries in the registry. They last until the process ends.
class Registration {
 public:
  Registration() {
    refuse_other_formats();
    const std::string path = registry_directory() / (id_ + unpublished_ending);
    const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
    const Descriptor file{checked(::open(path.c_str(), flags, S_IRUSR | S_IWUSR), path)};
    // Opened again, since a forked child inherits the mapping, which would keep the lock.
    lock_ = Descriptor{checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path)};
    checked(::flock(lock_.get(), LOCK_EX), path);
    errno = ::posix_fallocate(file.get(), 0, sizeof(Status));
    if (errno != 0) checked(-1, path);
    status_ = new (map_status(file, PROT_READ | PROT_WRITE)) Status;
  }

  [[nodiscard]] const std::string& id() const noexcept { return id_; }
  [[nodiscard]] Status& status() const noexcept { return *status_; }

  // The next four are for one thread, which must last as long as the process.

  /// Call it once the members of the status that are not atomic have been set.
  void publish() {
    listener_ = Channel::listen(id_);
    status_->life.hold();
    ::rename(path_of(unpublished_ending).c_str(), path_of(status_ending).c_str());
    restore();
  }

  [[nodiscard]] int listener() const noexcept { return listener_.get(); }

  [[nodiscard]] bool is_whole() const {
    return has_entry(id_ + status_ending) && has_entry(id_ + socket_ending);
  }

  /// Makes the entries that are missing. A removed file cannot get its name back, and others still
  /// have it mapped, so the status comes back as a link to this process's descriptor for it.
  void restore() {
    registry_directory();
    if (!has_entry(id_ + socket_ending)) {
      listener_ = {};
      listener_ = Channel::listen(id_);
    }
    // With the thread's id too, it leads nowhere once another process has this one's id.
    const std::string own =
        "/proc/" + std::to_string(::getpid()) + "/task/" + std::to_string(::syscall(SYS_gettid));
    link(own + "/fd/" + std::to_string(lock_.get()), status_ending);
    link(own + "/stat/", refusal_ending);  // Opening it fails for as long as this process lives.
  }

  void close_in_forked_child() noexcept {
    listener_ = {};
    lock_ = {};
  }

 private:
  [[nodiscard]] std::string path_of(const char* ending) const {
    return registry_path() / (id_ + ending);
  }

  void link(const std::string& target, const char* ending) const {
    const std::string path = path_of(ending);
    if (::symlink(target.c_str(), path.c_str()) != 0 && errno != EEXIST) checked(-1, path);
  }

  std::string id_ = random_token();
  Status* status_ = nullptr;
  Descriptor lock_;
  Descriptor listener_;
};

}  // namespace vmm::run
