#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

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

/// The NUMA node that the calling thread is running on, or 0.
inline int numa_node_of_this_thread() noexcept {
  unsigned node = 0;
  ::syscall(SYS_getcpu, nullptr, &node, nullptr);  // glibc has no function for it before 2.29.
  return static_cast<int>(node);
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
