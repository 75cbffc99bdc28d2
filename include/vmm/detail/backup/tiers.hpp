#pragma once

#include <memory>
#include <vector>

#include "vmm/detail/backup/disk_tier.hpp"
#include "vmm/detail/backup/host_tier.hpp"
#include "vmm/detail/backup/tier.hpp"

namespace vmm::detail {

using Tiers = std::vector<std::unique_ptr<Tier>>;

/// Every tier, the fastest first. A block goes to the first that accepts its tag and has room.
inline Tiers make_tiers(const HostMemorySource& memory, const DigestKey& key) {
  Tiers tiers;
  tiers.push_back(std::make_unique<HostTier>(memory));
  tiers.push_back(std::make_unique<DiskTier>(key));
  return tiers;
}

}  // namespace vmm::detail
