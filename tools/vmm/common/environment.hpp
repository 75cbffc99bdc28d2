#pragma once

#include <cstdlib>
#include <fstream>
#include <map>
#include <string>
#include <string_view>

#include "common/system.hpp"

namespace vmm::run {

using Variables = std::map<std::string, std::string>;

/// `vmm run` always sets it.
inline constexpr const char* group_variable = "VMM_RUN_GROUP";

inline bool is_setting(std::string_view name) {
  return name.starts_with("VMM_RUN_") || name.starts_with("CUDA_DEVICE_MEMORY_LIMIT");
}

/// "0" if it cannot be told.
inline std::string parent_of(const std::string& process) {
  std::ifstream status{"/proc/" + process + "/status"};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:\t")) return line.substr(line.find('\t') + 1);
  }
  return "0";
}

/// The settings that this process was started with, or else its nearest ancestor that had any. The
/// search ends at one that has nothing of `vmm run` in its environment.
inline Variables find_inherited_settings() {
  for (std::string process = "self"; process != "0"; process = parent_of(process)) {
    std::ifstream environment{"/proc/" + process + "/environ"};
    Variables settings;
    bool is_under_command = false;
    for (std::string item; std::getline(environment, item, '\0');) {
      const std::size_t equals = item.find('=');
      if (is_setting(item)) settings.emplace(item.substr(0, equals), item.substr(equals + 1));
      is_under_command |= item.starts_with("LD_") && item.find("/libraries-") != std::string::npos;
    }
    if (settings.contains(group_variable)) return settings;
    if (!is_under_command) break;
  }
  return {};
}

/// Empty if it is not set. Programs start children with a short list of variables, so in a process
/// that has lost the settings of `vmm run` those come from where it was started.
inline std::string variable(const std::string& name) {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  if (const char* value = std::getenv(name.c_str())) return value;
  if (!is_setting(name) || std::getenv(group_variable) != nullptr) return "";
  // NOLINTEND(concurrency-mt-unsafe)
  static const auto* const inherited = new Variables{find_inherited_settings()};
  const auto found = inherited->find(name);
  return found != inherited->end() ? found->second : "";
}

inline void set_variable(const std::string& name, const std::string& value) {
  checked(::setenv(name.c_str(), value.c_str(), 1), name);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace vmm::run
