#pragma once

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#include "cuda_machine.hpp"
#include "vmm/host_registration.hpp"

namespace bench {

/// Pinned host memory on huge pages, beside the GPU: the fastest kind to copy.
class Pinned {
 public:
  /// `size` is a multiple of 2 MiB.
  Pinned(const Device& device, std::size_t size)
      : pages_(allocate(size, device.capabilities().numa_node)),
        registration_(device, pages_.get(), size) {}

  [[nodiscard]] std::byte* data() const { return pages_.get(); }

 private:
  static constexpr std::size_t huge_page = std::size_t{2} << 20;
  static constexpr std::size_t threads = 16;

  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };
  using Pages = std::unique_ptr<std::byte, Free>;

  static Pages allocate(std::size_t size, int numa_node) {
    Pages pages{static_cast<std::byte*>(std::aligned_alloc(huge_page, size))};
    if (!pages) throw std::bad_alloc{};
    std::byte* const data = pages.get();
    madvise(data, size, MADV_HUGEPAGE);
    madvise(data, size, MADV_DONTFORK);
    if (numa_node >= 0 && numa_node < 64) {
      const unsigned long nodes = 1UL << numa_node;
      syscall(SYS_mbind, data, size, MPOL_PREFERRED, &nodes, 65, 0);
    }
    std::vector<std::jthread> workers;
    workers.reserve(threads);
    for (std::size_t first = 0; first < threads; ++first) {
      workers.emplace_back([=] {
        for (std::size_t at = first * huge_page; at < size; at += threads * huge_page) {
          std::fill_n(data + at, huge_page, std::byte{1});
        }
      });
    }
    return pages;
  }

  Pages pages_;
  vmm::HostRegistration<vmm::Cuda> registration_;
};

}  // namespace bench
