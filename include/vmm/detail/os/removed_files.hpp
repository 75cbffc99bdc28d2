#pragma once

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "vmm/error.hpp"

namespace vmm::detail {

/// The paths of a folder's entries that are named by a number. None if it is gone or closed to us.
inline std::vector<std::string> numbered_entries(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> open{::opendir(folder.c_str()), ::closedir};
  if (const int code = errno; !open && (code == EMFILE || code == ENFILE || code == ENOMEM)) {
    fail_system(code, "read " + folder);
  }
  std::vector<std::string> paths;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  while (const dirent* entry = open ? ::readdir(open.get()) : nullptr) {
    const char* name = entry->d_name;
    if (*name >= '0' && *name <= '9') paths.push_back(folder + '/' + name);
  }
  return paths;
}

/// Paths in /proc to the removed files of that name which this user's processes still have open.
inline std::vector<std::string> find_removed_files(const std::string& name) {
  const std::string ending = '/' + name + " (deleted)";
  std::vector<std::string> found;
  std::array<char, PATH_MAX> target{};
  for (const std::string& process : numbered_entries("/proc")) {
    struct stat status{};
    if (::stat(process.c_str(), &status) != 0 || status.st_uid != ::geteuid()) continue;
    for (const std::string& link : numbered_entries(process + "/fd")) {
      const ssize_t size = ::readlink(link.c_str(), target.data(), target.size());
      const std::string_view path{target.data(), size > 0 ? static_cast<std::size_t>(size) : 0};
      if (path.ends_with(ending)) found.push_back(link);
    }
  }
  return found;
}

}  // namespace vmm::detail
