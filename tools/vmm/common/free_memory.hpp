#pragma once

// The figure for free memory that a program gets from the driver and from NVML alike.

#include <algorithm>
#include <cstdint>

#include "common/registry.hpp"

namespace vmm::run {

/// What a process could give back on a device.
inline std::uint64_t could_give(const Status& status, const DeviceStatus& device) {
  // One that is allocating or waking has memory before its counters say so.
  const bool may_be_taking = status.state == State::awake || status.state == State::waking;
  return std::max(device.pausable.load(),
                  may_be_taking ? excess(device.charged, device.unpausable) : 0);
}

struct MemoryFigures {
  std::uint64_t free = 0;
  std::uint64_t total = 0;

  /// As if this process were awake, and all others had given what they can.
  [[nodiscard]] MemoryFigures with_turns(const Listing& listing, const Uuid& uuid) const {
    std::uint64_t available = free;
    std::uint64_t own_paused = 0;
    for (const Process& process : listing.processes) {
      const DeviceStatus* const device = process.status->find(uuid);
      if (device == nullptr) continue;
      if (process.is_this_process()) {
        own_paused = device->paused;
      } else {
        available += could_give(*process.status, *device);
      }
    }
    return {.free = excess(std::min(available, total), own_paused), .total = total};
  }

  /// `charged` is by all processes that share the limit.
  [[nodiscard]] MemoryFigures with_limit(std::uint64_t limit, std::uint64_t charged) const {
    return {.free = std::min(free, excess(limit, charged)), .total = std::min(total, limit)};
  }

  /// `offloaded` is by all processes that share the overflow. It comes after the limit.
  [[nodiscard]] MemoryFigures with_overflow(std::uint64_t overflow, std::uint64_t offloaded) const {
    return {.free = free + excess(overflow, offloaded), .total = total + overflow};
  }
};

}  // namespace vmm::run
