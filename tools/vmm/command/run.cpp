// `vmm run` puts the shim in front of the driver, and then becomes the program. So signals, the
// standard streams and the exit status are the program's own.

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <sstream>
#include <string>
#include <tuple>

#include "command/commands.hpp"
#include "command/entry_library_image.hpp"
#include "command/library_directory.hpp"
#include "command/options.hpp"
#include "command/original_libraries.hpp"
#include "common/registry.hpp"

namespace vmm::run {
namespace {

using Path = std::filesystem::path;

/// Takes the options off the front of `arguments`, which leaves the program and its own.
Settings take_options(Arguments& arguments) {
  Settings settings;
  const Options options{.values = {
                            {"--name", store_in(settings.name, parse_name)},
                            {"--idle", store_in(settings.idle, parse_duration)},
                            {"--deep-idle", store_in(settings.deep_idle, parse_duration)},
                            {"--limit", store_in(settings.limit, parse_limit)},
                            {"--overflow", store_in(settings.overflow, parse_overflow)},
                            {"--priority", store_in(settings.priority, parse_integer)},
                            {"--minimum-stay", store_in(settings.minimum_stay, parse_duration)},
                            {"--timeout",
                             [&](const std::string& text) {
                               settings.timeout = settings.reply_timeout = parse_duration(text);
                             }},
                            {"--max-host", store_in(settings.max_host, parse_limit)},
                            {"--spill", store_in(settings.spill, parse_directory)},
                            {"--log", store_in(settings.log, parse_log)},
                        }};
  options.take_from_front(arguments);
  if (arguments.empty()) throw UsageError{"run needs a program"};
  if (settings.overflow > settings.max_host)
    throw UsageError{"--overflow counts against --max-host, so it cannot be larger"};
  if (settings.name.empty()) {
    const std::string file = Path{arguments[0]}.filename();
    settings.name = is_name(file) ? file : "program";
  }
  return settings;
}

/// `relative` starts at the directory of this executable.
Path installed(const char* relative) {
  const Path path = std::filesystem::read_symlink("/proc/self/exe").parent_path() / relative;
  checked(::access(path.c_str(), R_OK), "this installation lacks " + path.string());
  return std::filesystem::canonical(path);
}

void prepend(const std::string& key, const std::string& item) {
  set_variable(key, variable(key).empty() ? item : item + ':' + variable(key));
}

/// Preloaded, it also wins over a program's own search path. It comes after the user's libraries,
/// as the driver would, and replaces any other libcuda.so.1 among them.
void preload(const Path& entry_library) {
  std::string others = variable("LD_PRELOAD");
  std::ranges::replace(others, ' ', ':');
  std::istringstream items{others};
  std::string list;
  for (std::string item; std::getline(items, item, ':');) {
    const bool is_driver = Path{item}.filename().string().starts_with("libcuda.so");
    if (!item.empty() && !is_driver) list += item + ':';
  }
  set_variable("LD_PRELOAD", list + entry_library.string());
  // AddressSanitizer refuses to start after a preloaded library, in case that replaces malloc.
  prepend("ASAN_OPTIONS", "verify_asan_link_order=0");
}

void put_shim_in_front(const Path& driver) {
  const EntryLibraryImage image{driver, installed(VMM_PATH_TO_SHIM),
                                installed(VMM_PATH_TO_LIBRARY)};
  const Path directory = library_directory(
      {.files = {{"libcuda.so.1", image.bytes()}}, .links = {{"libcuda.so", "libcuda.so.1"}}});
  preload(directory / "libcuda.so.1");
  prepend("LD_LIBRARY_PATH", directory);
  set_variable("VMM_RUN_DRIVER", driver);
}

void put_nvml_shim_in_front() {
  const Path nvml = find_nvml();
  if (nvml.empty()) return;
  const Path shim = installed(VMM_PATH_TO_NVML_SHIM);
  prepend("LD_LIBRARY_PATH",
          library_directory({.files = {},
                             .links = {{"libnvidia-ml.so", shim},
                                       {"libnvidia-ml.so.1", shim},
                                       {VMM_ORIGINAL_NVML, nvml},
                                       {"vmm", std::filesystem::read_symlink("/proc/self/exe")}}}));
}

}  // namespace

int run_program(Arguments arguments) {
  Settings settings = take_options(arguments);
  // It throws if one of the variables is wrong.
  for (int device = 0; device < max_devices; ++device)
    std::ignore = Settings::limit_in_variables(device);
  if (const Path driver = find_driver(); !driver.empty()) {
    refuse_other_formats();
    set_variable("VMM_RUN_DIRECTORY", registry_directory());
    settings.group = random_token();
    settings.put_in_environment();
    put_shim_in_front(driver);
    put_nvml_shim_in_front();
  }

  ::execvp(arguments[0], arguments.data());
  const int code = errno;
  std::cerr << "vmm: cannot run " << printable(arguments[0]) << ": "
            << std::generic_category().message(code) << '\n';
  return code == ENOENT ? 127 : 126;  // As a shell does.
}

}  // namespace vmm::run
