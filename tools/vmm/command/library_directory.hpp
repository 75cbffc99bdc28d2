#pragma once

// The directories that `vmm run` puts on the loader's search path.

#include <sys/stat.h>
#include <sys/statvfs.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>

#include "common/registry.hpp"

namespace vmm::run {

/// By name.
struct DirectoryContents {
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> links;
};

/// Makes it if need be. Throws unless the loader can take libraries from it, and only ours.
inline void prepare_for_libraries(const std::string& path) {
  if (path.find_first_of(" :;$") != std::string::npos) {
    throw std::runtime_error{path + " must not have a space or any of : ; $"};
  }
  make_private_directory(path);
  struct statvfs mount{};
  checked(::statvfs(path.c_str(), &mount), path);
  if ((mount.f_flag & ST_NOEXEC) != 0) throw std::runtime_error{path + " is mounted noexec"};
}

/// Nobody sees a part of it, and one that is right stays as it is.
inline void write_library(const std::filesystem::path& path, const std::string& bytes) {
  std::ifstream old{path, std::ios::binary};
  if (old && std::string(std::istreambuf_iterator<char>{old}, {}) == bytes) return;
  const std::filesystem::path unfinished = path.parent_path() / random_token();
  const AtEnd remove{[&] { ::unlink(unfinished.c_str()); }};
  std::ofstream file{unfinished, std::ios::binary};
  checked(file << bytes << std::flush ? 0 : -1, "cannot write " + path.string());
  // The sticky bit keeps systemd-tmpfiles from removing it when it is old.
  checked(::chmod(unfinished.c_str(), S_ISVTX | S_IRWXU), unfinished);
  std::filesystem::rename(unfinished, path);
}

inline void fill(const std::filesystem::path& directory, const DirectoryContents& contents) {
  if (::mkdir(directory.c_str(), S_IRWXU) != 0 && errno != EEXIST) checked(-1, directory);
  for (const auto& [name, bytes] : contents.files) write_library(directory / name, bytes);
  for (const auto& [name, target] : contents.links) {
    const std::filesystem::path link = directory / name;
    if (::symlink(target.c_str(), link.c_str()) != 0 && errno != EEXIST) checked(-1, link);
  }
}

/// A directory with these contents, which runs that need the same share. Every later child of the
/// program needs it, so the registry is the last choice: a logout can remove that.
inline std::filesystem::path library_directory(const DirectoryContents& contents) {
  std::string all;
  for (const auto& [name, bytes] : contents.files) all += name + bytes;
  for (const auto& [name, target] : contents.links) all += name + target;
  const std::string name = "libraries-" + std::to_string(std::hash<std::string>{}(all));
  const std::string own = "/vmm-run-" + std::to_string(::geteuid());
  std::string reasons;
  for (const std::string& parent :
       {"/var/tmp" + own, "/tmp" + own, registry_directory().string()}) {
    try {
      prepare_for_libraries(parent);
      std::filesystem::path directory = std::filesystem::path{parent} / name;
      fill(directory, contents);
      return directory;
    } catch (const std::runtime_error& error) {
      reasons += std::string{"; "} + error.what();
    }
  }
  throw std::runtime_error{
      "there is no place for the program's libcuda.so.1, so name one in VMM_RUN_DIRECTORY" +
      reasons};
}

}  // namespace vmm::run
