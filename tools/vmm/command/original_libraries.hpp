#pragma once

// Where the driver and NVML are. Inside another `vmm run`, their names lead to its libraries.

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "common/entry_library.hpp"

namespace vmm::run {

/// The library that the loader finds under a name. Empty if there is none, here and below.
inline std::filesystem::path find_library(const char* name) {
  void* library = ::dlopen(name, RTLD_LAZY | RTLD_LOCAL);
  const link_map* loaded = nullptr;
  if (library == nullptr || ::dlinfo(library, RTLD_DI_LINKMAP, &loaded) != 0) return {};
  return std::filesystem::canonical(loaded->l_name);
}

inline std::filesystem::path find_driver() {
  void* library = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) return {};
  const auto* outer = static_cast<const EntryLibrary*>(::dlsym(library, EntryLibrary::own_symbol));
  return outer != nullptr ? outer->driver.view() : find_library("libcuda.so.1");
}

inline std::filesystem::path find_nvml() {
  const std::filesystem::path original = find_library(VMM_ORIGINAL_NVML);
  return !original.empty() ? original : find_library("libnvidia-ml.so.1");
}

}  // namespace vmm::run
