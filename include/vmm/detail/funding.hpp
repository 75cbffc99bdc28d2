#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "vmm/detail/account.hpp"
#include "vmm/device.hpp"

namespace vmm::detail {

/// Where the chunks of a table are counted.
struct Funding {
  std::shared_ptr<Account> resident = {};   ///< Chunks that have physical memory.
  std::shared_ptr<Account> committed = {};  ///< Those, and the evicted ones.
  /// Device memory that must stay free. It can change at any time.
  std::shared_ptr<const std::atomic<std::size_t>> margin = {};
};

/// Refuses at once what could not be had anyway, rather than after taking all there is.
template <Backend B>
[[nodiscard]] Charge fund(const Device<B>& device, const Funding& funding, std::size_t bytes) {
  Charge charge{funding.resident, bytes};
  const std::size_t margin = funding.margin ? funding.margin->load() : 0;
  if (bytes != 0 && (margin != 0 || bytes > 1_GiB)) {
    const std::size_t room = excess(device.memory_info().free, margin);
    if (bytes > room) {
      throw OutOfMemory(
          Resource::device,
          margin != 0 ? "commit, leaving a margin of " + format_size(margin) : "commit", bytes,
          room);
    }
  }
  return charge;
}

}  // namespace vmm::detail
