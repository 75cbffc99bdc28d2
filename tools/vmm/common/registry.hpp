#pragma once

// The processes of one user that run under `vmm run`. Each has a status file and a socket in a
// directory that only that user can enter, and holds a lock on the file for as long as it lives.

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <random>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/settings.hpp"
#include "common/spare_descriptors.hpp"
#include "common/status.hpp"

namespace vmm::run {

// A process's entries are named by its id and one of these.
inline constexpr const char* status_ending = ".status";
/// The status file while the process fills it in. It is empty until it is locked.
inline constexpr const char* unpublished_ending = ".new";
inline constexpr const char* socket_ending = ".socket";
/// Format 1 passes over other formats in silence. But it fails at a status file that it cannot
/// open, and prints that file's name.
inline constexpr const char* refusal_ending =
    " is a program under a newer vmm, with which this vmm cannot take turns.status";

/// It is how often a process looks whether its entries are still there.
inline constexpr Duration publishing_interval = std::chrono::milliseconds{200};

/// A process writes its heartbeat at that interval too, unless it is stopped.
inline constexpr Duration longest_heartbeat_gap = std::chrono::seconds{3};

inline std::string random_token() {
  std::random_device random;
  std::ostringstream text;
  text << std::hex << random() << random();
  return text.str();
}

/// The user may have named a folder that has other files too, and those must not be removed.
inline bool is_token(std::string_view text) {
  return text.size() >= 8 && text.size() <= 16 &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// It may not exist.
inline const std::filesystem::path& registry_path() {
  static const auto* const path = [] {
    const std::string given = variable("VMM_RUN_DIRECTORY");
    return new std::filesystem::path{std::filesystem::absolute(
        given.empty() ? "/dev/shm/vmm-run-" + std::to_string(::geteuid()) : given)};
  }();
  return *path;
}

/// Throws if it exists and is not private.
inline void make_private_directory(const std::string& path) {
  if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) checked(-1, "cannot make " + path);
  struct stat found{};
  checked(::lstat(path.c_str(), &found), path);
  const bool is_private = found.st_uid == ::geteuid() && (found.st_mode & (S_IRWXG | S_IRWXO)) == 0;
  if (!S_ISDIR(found.st_mode) || !is_private) {
    throw std::runtime_error{path + " must be a directory of your own that nobody else can enter"};
  }
}

/// Makes it if need be.
inline std::filesystem::path registry_directory() {
  make_private_directory(registry_path());
  return registry_path();
}

inline std::filesystem::path socket_of(const std::string& id) {
  return registry_directory() / (id + socket_ending);
}

/// A link counts, wherever it leads.
inline bool has_entry(const std::string& name) {
  struct stat found{};
  return ::lstat((registry_path() / name).c_str(), &found) == 0;
}

inline Descriptor open_to_read(const std::string& path) {
  return Descriptor{
      SpareDescriptors::open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); })};
}

inline std::vector<std::string> registry_entries() {
  const std::string path = registry_directory();
  DIR* folder = nullptr;
  const auto open = [&] { return (folder = ::opendir(path.c_str())) != nullptr ? 0 : -1; };
  checked(SpareDescriptors::open(open), path);
  const AtEnd close{[&] { ::closedir(folder); }};
  std::vector<std::string> names;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  while (const dirent* entry = ::readdir(folder)) names.emplace_back(entry->d_name);
  return names;
}

inline void* map_status(const Descriptor& file, int protection) {
  void* address = ::mmap(nullptr, sizeof(Status), protection, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) checked(-1, "cannot map a status file");
  return address;
}

inline void remove_entries(const std::string& id) {
  for (const char* ending : {refusal_ending, socket_ending, status_ending, unpublished_ending}) {
    ::unlink((registry_path() / (id + ending)).c_str());
  }
}

/// Whether the process failed or was killed before it had published its status.
inline bool has_ended_unpublished(const std::string& id) {
  const Descriptor file = open_to_read(registry_path() / (id + unpublished_ending));
  struct stat found{};
  return ::fstat(file.get(), &found) == 0 && found.st_size != 0 &&
         ::flock(file.get(), LOCK_SH | LOCK_NB) == 0;
}

/// A process that was alive when it was listed.
struct Process {
  std::string id;
  std::shared_ptr<const Status> status;

  /// If not, it is in another container, and the `pid` in its status is of no use here.
  [[nodiscard]] bool shares_process_ids() const {
    return status->pid_namespace == own_pid_namespace();
  }

  [[nodiscard]] bool is_this_process() const {
    return status->pid == ::getpid() && shares_process_ids();
  }

  /// By a signal, a debugger or the freezer of its control group. Only the heartbeat tells of the
  /// last, and of a process in another container.
  [[nodiscard]] bool is_stopped() const {
    if (now() > status->heartbeat.load() + longest_heartbeat_gap) return true;
    if (!shares_process_ids()) return false;
    const Descriptor file = open_to_read("/proc/" + std::to_string(status->pid) + "/stat");
    std::array<char, 128> start{};
    if (::read(file.get(), start.data(), start.size() - 1) <= 0) return false;
    const std::string_view line{start.data()};
    const std::size_t state = line.rfind(") ");
    return state != std::string::npos && (start.at(state + 2) == 'T' || start.at(state + 2) == 't');
  }
};

struct Listing {
  std::vector<Process> processes;
  std::vector<std::int32_t> pids_of_other_formats;

  /// Empty if there are none.
  [[nodiscard]] std::string describe_other_formats() const {
    if (pids_of_other_formats.empty()) return "";
    return "process " + std::to_string(pids_of_other_formats.front()) +
           " runs under another release of vmm, with which this one cannot take turns. End it, or "
           "keep the two apart with VMM_RUN_DIRECTORY";
  }

  /// Adds the process with that id, or removes its entries if it has ended.
  void add(const std::string& id) {
    const std::string path = registry_path() / id;
    const bool was_there = has_entry(id + status_ending);  // It can be a link that leads nowhere.
    const Descriptor file = open_to_read(path + status_ending);
    if (!file && errno != ENOENT) checked(-1, path + status_ending);
    if (!file && !was_there) return;
    if (!file || ::flock(file.get(), LOCK_SH | LOCK_NB) == 0) return remove_entries(id);
    struct stat found{};
    StatusHeader header;
    checked(::fstat(file.get(), &found), path + status_ending);
    checked(static_cast<int>(::read(file.get(), &header, sizeof header)), path + status_ending);
    if (header.version != format_version || found.st_size != sizeof(Status)) {
      return pids_of_other_formats.push_back(header.pid);
    }
    const auto unmap = [](const Status* mapped) {
      ::munmap(const_cast<Status*>(mapped), sizeof(Status));
    };
    processes.push_back({id, {static_cast<const Status*>(map_status(file, PROT_READ)), unmap}});
  }
};

/// It also removes the entries of those that have ended. Those of `known` that are alive are listed
/// even while their entries are missing.
inline Listing list_processes(std::span<const Process> known = {}) {
  Listing listing;
  for (const Process& process : known) {
    if (process.status->life.shows_life()) listing.processes.push_back(process);
  }
  for (const std::string& name : registry_entries()) {
    const std::string id = name.substr(0, name.find_first_of(". "));
    if (!is_token(id)) continue;
    if (std::ranges::find(listing.processes, id, &Process::id) != listing.processes.end()) continue;
    if (name == id + status_ending) listing.add(id);
    if (name == id + unpublished_ending && has_ended_unpublished(id)) remove_entries(id);
    if (name == id + refusal_ending && !has_entry(id + status_ending)) {
      ::unlink((registry_path() / name).c_str());
    }
  }
  return listing;
}

inline void refuse_other_formats() {
  const std::string reason = list_processes().describe_other_formats();
  if (!reason.empty()) throw std::runtime_error{reason};
}

}  // namespace vmm::run
