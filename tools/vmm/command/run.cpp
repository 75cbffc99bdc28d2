// `vmm run` puts the shim in front of the driver, and then becomes the program. So signals, the
// standard streams and the exit status are the program's own.

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "command/commands.hpp"
#include "command/options.hpp"
#include "common/registry.hpp"

namespace vmm::run {
namespace {

using Path = std::filesystem::path;

/// The real library that the loader finds under a name; empty if there is none.
std::string find_original(const char* soname, const std::string& key) {
  if (!variable(key).empty()) return variable(key);  // Inside another `vmm run`, ours comes first.
  void* library = ::dlopen(soname, RTLD_LAZY | RTLD_LOCAL);
  const link_map* loaded = nullptr;
  if (library == nullptr || ::dlinfo(library, RTLD_DI_LINKMAP, &loaded) != 0) return "";
  set_variable(key, std::filesystem::canonical(loaded->l_name));
  return variable(key);
}

/// `relative` starts at the directory of this executable.
Path installed(const char* relative) {
  const Path path = std::filesystem::read_symlink("/proc/self/exe").parent_path() / relative;
  checked(::access(path.c_str(), R_OK), "this installation lacks " + path.string());
  return std::filesystem::canonical(path);
}

/// A directory of links for the loader's search path. A wheel cannot hold links, and the loader's
/// variables cannot hold every path. Runs that need the same links share it.
Path directory_of_links(const std::map<std::string, Path>& targets) {
  std::string all;
  for (const auto& [name, target] : targets) all += name + target.string();
  Path directory =
      registry_directory() / ("links-" + std::to_string(std::hash<std::string>{}(all)));
  if (directory.string().find_first_of(" :;$") != std::string::npos) {
    throw std::invalid_argument{"VMM_RUN_DIRECTORY must not have a space or any of : ; $"};
  }
  std::filesystem::create_directory(directory);
  for (const auto& [name, target] : targets) {
    const Path link = directory / name;
    if (::symlink(target.c_str(), link.c_str()) != 0 && errno != EEXIST) checked(-1, link);
  }
  return directory;
}

void prepend(const std::string& key, const std::string& item) {
  set_variable(key, variable(key).empty() ? item : item + ':' + variable(key));
}

void put_shim_in_front(Settings& settings, bool has_limit) {
  const Path shim = installed(VMM_PATH_TO_SHIM);
  std::map<std::string, Path> links{{"libcuda.so", shim}, {"libcuda.so.1", shim}};
  if (const Path nvml = has_limit ? find_original("libnvidia-ml.so.1", "VMM_RUN_NVML") : "";
      !nvml.empty()) {
    links["libnvidia-ml.so"] = links["libnvidia-ml.so.1"] = installed(VMM_PATH_TO_NVML_SHIM);
    links[VMM_ORIGINAL_NVML] = nvml;
  }
  const Path directory = directory_of_links(links);
  // Preloaded, it also wins over a program's own search path.
  prepend("LD_PRELOAD", directory / "libcuda.so.1");
  prepend("LD_LIBRARY_PATH", directory);
  set_variable("VMM_RUN_DIRECTORY", registry_directory());
  settings.library = installed(VMM_PATH_TO_LIBRARY);
  settings.group = random_token();
  settings.put_in_environment();
}

}  // namespace

int run_program(Arguments arguments) {
  Settings settings = take_options(arguments);
  bool has_limit = false;
  for (int device = 0; device < max_devices; ++device) {
    has_limit |= settings.limit_of(device) != unlimited;
  }
  settings.driver = find_original("libcuda.so.1", "VMM_RUN_DRIVER");
  if (!settings.driver.empty()) put_shim_in_front(settings, has_limit);

  ::execvp(arguments[0], arguments.data());
  const int code = errno;
  std::cerr << "vmm: cannot run " << arguments[0] << ": " << std::generic_category().message(code)
            << '\n';
  return code == ENOENT ? 127 : 126;  // As a shell does.
}

}  // namespace vmm::run
