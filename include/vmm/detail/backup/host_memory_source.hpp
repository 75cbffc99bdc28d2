#pragma once

#include <cstddef>
#include <memory>

#include "vmm/arena_options.hpp"
#include "vmm/detail/backup/pinned_buffer.hpp"
#include "vmm/detail/quota/host_memory_budget.hpp"

namespace vmm::detail {

/// Where an arena gets host memory, for backups and for staging. Thread-safe.
class HostMemorySource {
 public:
  HostMemorySource(const AnyDevice& device, const ArenaOptions& options)
      : device_(device),
        huge_pages_(options.huge_pages),
        cap_(std::make_shared<Account>(options.max_host_bytes, nullptr,
                                       "the cap on backups and offloaded memory", Resource::host)) {
  }

  /// `ArenaOptions::max_host_bytes`, and what counts against it.
  [[nodiscard]] const std::shared_ptr<Account>& cap() const noexcept { return cap_; }
  [[nodiscard]] HostMemoryBudget budget() const { return HostMemoryBudget{topics_}; }
  [[nodiscard]] const HostMemoryTopics& topics() const noexcept { return topics_; }

  /// Addresses, whose pages will come from near the device.
  [[nodiscard]] HostPages map(std::size_t size) const {
    return HostPages{size, device_.capabilities().numa_node};
  }

  /// The addresses for one buffer, from the front of `pages`.
  [[nodiscard]] HostPages take_front(HostPages& pages, std::size_t size) const noexcept {
    if (huge_pages_) pages.prefer_huge(size);
    return pages.take_front(size);
  }

  /// A buffer outside the cap, which is yet to be touched and pinned.
  [[nodiscard]] std::unique_ptr<PinnedBuffer> make_untouched(std::size_t size,
                                                             const char* operation) const {
    size = round_up(size, system_page_size());
    HostMemoryBudget host = budget();
    host.wait_for_caches(size, size);
    const auto claim = host.claim(size, operation);
    HostPages pages = map(size);
    return std::make_unique<PinnedBuffer>(take_front(pages, size), size, Charge{}, claim);
  }

  /// A ready buffer for the library's own use, outside the cap.
  [[nodiscard]] std::shared_ptr<PinnedBuffer> make_scratch(std::size_t size) const {
    std::shared_ptr<PinnedBuffer> buffer = make_untouched(size, "get staging memory");
    buffer->touch({0, buffer->size()});
    buffer->pin(device_);
    return buffer;
  }

 private:
  const AnyDevice device_;
  const bool huge_pages_;
  const std::shared_ptr<Account> cap_;
  const HostMemoryTopics topics_;
};

}  // namespace vmm::detail
