#pragma once

#include <unistd.h>
#include <filesystem>
#include <string>

namespace vmm::test {

/// Where the shared ledger of that name lies.
inline std::filesystem::path quota_file_of(const std::string& name,
                                           const std::string& format = "1") {
  std::string path = "/dev/shm/vmm-quota-" + format + "-" + std::to_string(::geteuid()) + "-";
  for (const char c : name) path += {"0123456789abcdef"[c / 16], "0123456789abcdef"[c % 16]};
  return path;
}

}  // namespace vmm::test
