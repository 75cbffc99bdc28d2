#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda_machine.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"
#include "vmm/detail/os/host_pages.hpp"
#include "vmm/host_registration.hpp"

namespace bench {

/// Pinned host memory on huge pages: the fastest kind to copy.
class Pinned {
 public:
  Pinned(const Device& device, std::size_t size)
      : pages_(size, device.capabilities().numa_node),
        registration_(device, touched(pages_, size), size) {}

  [[nodiscard]] std::byte* data() const { return pages_.data(); }

 private:
  static std::byte* touched(const vmm::detail::HostPages& pages, std::size_t size) {
    pages.prefer_huge(size);
    constexpr std::size_t step = vmm::detail::huge_page_size;
    const std::size_t count = vmm::detail::divide_up(size, step);
    vmm::detail::ParallelJobs{count, 16,
                              [&](std::size_t page, std::size_t /*worker*/) {
                                std::fill_n(pages.data() + page * step, step, std::byte{1});
                              }}
        .wait_for(count);
    return pages.data();
  }

  vmm::detail::HostPages pages_;
  vmm::HostRegistration<vmm::Cuda> registration_;
};

}  // namespace bench
