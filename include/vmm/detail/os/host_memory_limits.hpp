#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "vmm/detail/os/system_memory.hpp"
#include "vmm/size.hpp"

namespace vmm::detail {

/// A bound on this process's host memory: the machine's size, or the limit of a cgroup.
struct HostMemoryLimit {
  std::string file;       ///< The kernel file that it was read from.
  std::size_t available;  ///< What can still be taken before the out-of-memory killer acts.
  std::size_t size;       ///< The whole of it. Zero if the kernel does not say.

  /// What no backup may take, so that the rest of the process and its neighbours go on working.
  [[nodiscard]] std::size_t headroom() const noexcept {
    return std::clamp<std::size_t>(size / 64, 64_MiB, 4_GiB);
  }

  /// With less than this available, backups that are only a cache are given back. It is what others
  /// can take in the time that that needs.
  [[nodiscard]] std::size_t low_mark() const noexcept {
    return headroom() + std::min<std::size_t>(size / 8, 32_GiB);
  }
};

/// The machine's limit, and then those of the enclosing cgroups. Tests pass a `root` of their own.
inline std::vector<HostMemoryLimit> host_memory_limits(const std::string& root = "") {
  const std::string meminfo = root + "/proc/meminfo";
  const std::string figures = read_kernel_file(meminfo);
  const auto kib = number_in(field_of(figures, "MemAvailable:"));
  const std::size_t machine = number_in(field_of(figures, "MemTotal:")).value_or(0) << 10;
  std::vector<HostMemoryLimit> limits{{meminfo, kib ? *kib << 10 : unlimited, machine}};

  const std::string groups = read_kernel_file(root + "/proc/self/cgroup");
  const auto add_cgroups = [&](const char* key, const char* mount, const char* limit_file,
                               const char* usage_file, const std::string& stat_prefix) {
    for (std::string group{field_of(groups, key)}; !group.empty();) {
      group.erase(group.find_last_not_of('/') + 1);
      const std::string folder = (root + mount).append(group).append("/memory.");
      const auto limit = number_in(read_kernel_file(folder + limit_file));
      if (limit && *limit <= largest_size) {
        const std::string stat = read_kernel_file(folder + "stat");
        const std::size_t page_cache =  // The kernel drops this before it kills.
            number_in(field_of(stat, stat_prefix + "active_file ")).value_or(0) +
            number_in(field_of(stat, stat_prefix + "inactive_file ")).value_or(0);
        const std::size_t usage = number_in(read_kernel_file(folder + usage_file)).value_or(0);
        limits.push_back({folder + limit_file, excess(*limit, excess(usage, page_cache)), *limit});
      }
      group.erase(group.rfind('/') + 1);
    }
  };
  add_cgroups("0::", "/sys/fs/cgroup", "max", "current", "\n");
  add_cgroups(":memory:", "/sys/fs/cgroup/memory", "limit_in_bytes", "usage_in_bytes", "\ntotal_");
  return limits;
}

/// The least that any of the limits allows.
inline std::size_t available_host_memory(const std::string& root = "") {
  std::size_t least = unlimited;
  for (const HostMemoryLimit& limit : host_memory_limits(root)) {
    least = std::min(least, limit.available);
  }
  return least;
}

}  // namespace vmm::detail
