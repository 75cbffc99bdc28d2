#pragma once

// The processes of one user that run under `vmm run`. Each has a status file and a socket in a
// directory that only that user can enter, and holds a lock on the file for as long as it lives.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/settings.hpp"
#include "common/status.hpp"

namespace vmm::run {

inline std::string random_token() {
  std::random_device random;
  std::ostringstream text;
  text << std::hex << random() << random();
  return text.str();
}

/// Makes it if need be.
inline std::filesystem::path registry_directory() {
  std::string path = variable("VMM_RUN_DIRECTORY");
  if (path.empty()) path = "/dev/shm/vmm-run-" + std::to_string(::geteuid());
  if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) checked(-1, "cannot make " + path);
  struct stat found{};
  checked(::lstat(path.c_str(), &found), path);
  const bool is_private = found.st_uid == ::geteuid() && (found.st_mode & (S_IRWXG | S_IRWXO)) == 0;
  if (!S_ISDIR(found.st_mode) || !is_private) {
    throw std::runtime_error{path + " must be a directory of your own that nobody else can enter"};
  }
  return std::filesystem::absolute(path);
}

inline std::filesystem::path socket_of(const std::string& id) {
  return registry_directory() / (id + ".socket");
}

inline void* map_status(const Descriptor& file, int protection) {
  void* address = ::mmap(nullptr, sizeof(Status), protection, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) checked(-1, "cannot map a status file");
  return address;
}

/// A process that was alive when it was listed.
struct Process {
  std::string id;
  std::shared_ptr<const Status> status;

  [[nodiscard]] bool is_stopped() const {
    std::string line;
    std::getline(std::ifstream{"/proc/" + std::to_string(status->pid) + "/stat"}, line, '\0');
    const std::size_t state = line.rfind(") ");
    return state != std::string::npos && (line[state + 2] == 'T' || line[state + 2] == 't');
  }
};

/// It also removes the files of those that have ended.
inline std::vector<Process> list_processes() {
  std::vector<Process> processes;
  for (const auto& entry : std::filesystem::directory_iterator{registry_directory()}) {
    if (entry.path().extension() != ".status") continue;
    const Descriptor file{::open(entry.path().c_str(), O_RDONLY | O_CLOEXEC)};
    if (!file && errno == ENOENT) continue;
    struct stat found{};
    checked(file ? ::fstat(file.get(), &found) : -1, entry.path());
    if (::flock(file.get(), LOCK_SH | LOCK_NB) == 0) {
      ::unlink(socket_of(entry.path().stem()).c_str());
      ::unlink(entry.path().c_str());
    } else if (found.st_size == sizeof(Status)) {
      const std::shared_ptr<const Status> status{
          static_cast<const Status*>(map_status(file, PROT_READ)),
          [](const Status* mapped) { ::munmap(const_cast<Status*>(mapped), sizeof(Status)); }};
      if (status->version == format_version) processes.push_back({entry.path().stem(), status});
    }
  }
  return processes;
}

/// What the processes of a group have charged to their limit on a device.
inline std::uint64_t charged_by_group(const Token& group, const Uuid& uuid) {
  std::uint64_t bytes = 0;
  for (const Process& process : list_processes()) {
    const DeviceStatus* device = process.status->find(uuid);
    if (device != nullptr && process.status->group == group) bytes += device->charged;
  }
  return bytes;
}

/// This process's own entry. It lasts until the process ends.
class Registration {
 public:
  Registration() : path_(registry_directory() / (id_ + ".new")) {
    const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
    const Descriptor file{checked(::open(path_.c_str(), flags, S_IRUSR | S_IWUSR), path_)};
    errno = ::posix_fallocate(file.get(), 0, sizeof(Status));
    if (errno != 0) checked(-1, path_);
    status_ = new (map_status(file, PROT_READ | PROT_WRITE)) Status;
    // Opened again, since a forked child inherits the mapping, which would keep the lock.
    lock_ = Descriptor{checked(::open(path_.c_str(), O_RDONLY | O_CLOEXEC), path_)};
    checked(::flock(lock_.get(), LOCK_EX), path_);
  }

  [[nodiscard]] const std::string& id() const noexcept { return id_; }
  [[nodiscard]] Status& status() const noexcept { return *status_; }

  /// Call it once the members of the status that are not atomic have been set.
  void publish() const { std::filesystem::rename(path_, path_.parent_path() / (id_ + ".status")); }

  void close_in_forked_child() noexcept { lock_ = {}; }

 private:
  std::string id_ = random_token();
  std::filesystem::path path_;
  Status* status_ = nullptr;
  Descriptor lock_;
};

}  // namespace vmm::run
