#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

inline std::size_t system_page_size() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

/// The text of a small file under /proc or /sys; empty where there is none.
inline std::string read_kernel_file(const std::string& path) {
  std::array<char, 8192> text{};
  const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return {};
  // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): these files never block.
  const ssize_t size = ::read(fd, text.data(), text.size());
  ::close(fd);
  return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

/// The rest of the line after `key`.
inline std::string_view field_of(std::string_view text, std::string_view key) {
  const std::size_t at = text.find(key);
  if (at == std::string_view::npos) return {};
  text.remove_prefix(at + key.size());
  return text.substr(0, text.find('\n'));
}

inline std::optional<std::size_t> number_in(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  std::size_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{}) return {};
  return value;
}

/// The NUMA node of a PCI device such as "0000:3B:00.0", or -1.
inline int numa_node_of(std::string bus_id) {
  for (char& c : bus_id) c = (c >= 'A' && c <= 'F') ? static_cast<char>(c - 'A' + 'a') : c;
  const auto node = number_in(read_kernel_file("/sys/bus/pci/devices/" + bus_id + "/numa_node"));
  return node ? static_cast<int>(*node) : -1;
}

/// A bound on this process's host memory: the machine's size, or the limit of a cgroup.
struct HostMemoryLimit {
  std::string file;       ///< The kernel file that it was read from.
  std::size_t available;  ///< What can still be taken before the out-of-memory killer acts.
};

/// The machine's limit, and then those of the enclosing cgroups. Tests pass a `root` of their own.
inline std::vector<HostMemoryLimit> host_memory_limits(const std::string& root = "") {
  const std::string meminfo = root + "/proc/meminfo";
  const auto kib = number_in(field_of(read_kernel_file(meminfo), "MemAvailable:"));
  std::vector<HostMemoryLimit> limits{{meminfo, kib ? *kib << 10 : unlimited}};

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
        limits.push_back({folder + limit_file, excess(*limit, excess(usage, page_cache))});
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

/// Maps `size` private bytes at a multiple of `alignment`. They cost nothing until touched.
inline std::byte* map_aligned(std::size_t size, std::size_t alignment, int protection) {
  void* base = ::mmap(nullptr, size + alignment, protection,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) {
    const int code = errno;
    fail_system(code, "mmap", size, Resource::address_space);
  }
  const std::size_t head = round_up(address_of(base), alignment) - address_of(base);
  std::byte* data = static_cast<std::byte*>(base) + head;
  if (head != 0) ::munmap(base, head);
  ::munmap(data + size, alignment - head);
  return data;
}

}  // namespace vmm::detail
