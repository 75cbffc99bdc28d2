#pragma once

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <utility>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/os/system_memory.hpp"

namespace vmm::detail {

inline constexpr std::size_t huge_page_size = 2_MiB;

/// Owns private addresses, aligned to huge pages, which cost nothing until they are touched.
class HostPages {
 public:
  /// Pages will come from `numa_node` while it has any; -1 means wherever they are touched.
  explicit HostPages(std::size_t size, int numa_node = -1)
      : size_(round_up(size, huge_page_size)),
        data_(map_aligned(size_, huge_page_size, PROT_READ | PROT_WRITE)) {
    // All three are advice: without them the memory is slower, and no less correct.
    ::madvise(data_, size_, MADV_DONTFORK);
    ::madvise(data_, size_, MADV_NOHUGEPAGE);
    std::array<unsigned long, 16> nodes{};
    if (const auto node = static_cast<std::size_t>(numa_node); node < 64 * nodes.size()) {
      nodes.at(node / 64) = 1UL << (node % 64);
      ::syscall(SYS_mbind, data_, size_, MPOL_PREFERRED, nodes.data(), 64 * nodes.size() + 1, 0);
    }
  }
  HostPages(HostPages&& other) noexcept
      : size_(std::exchange(other.size_, 0)), data_(other.data_) {}
  HostPages& operator=(HostPages&&) = delete;

  /// At exit nothing waits for the device any more, so a copy may still be using the pages.
  ~HostPages() {
    if (size_ != 0 && !Process::exiting()) ::munmap(data_, size_);
  }

  [[nodiscard]] std::byte* data() const noexcept { return data_; }

  /// Hands over the addresses that hold the first `size` bytes.
  [[nodiscard]] HostPages take_front(std::size_t size) noexcept {
    size = round_up(size, huge_page_size);
    size_ -= size;
    return {std::exchange(data_, data_ + size), size};
  }

  /// Asks for huge pages where the first `size` bytes fill them, so that none is partly wasted.
  void prefer_huge(std::size_t size) const noexcept {
    ::madvise(data_, round_down(size, huge_page_size), MADV_HUGEPAGE);
  }

 private:
  HostPages(std::byte* data, std::size_t size) noexcept : size_(size), data_(data) {}

  std::size_t size_;
  std::byte* data_;
};

}  // namespace vmm::detail
