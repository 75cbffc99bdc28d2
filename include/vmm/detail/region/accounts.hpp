#pragma once

#include <atomic>
#include <memory>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

class Account;
class HostChunkPool;
class Margin;

/// Where the chunks of a region are counted. Each may be null.
struct Accounts {
  std::shared_ptr<Account> resident = {};   ///< Chunks that have device memory.
  std::shared_ptr<Account> committed = {};  ///< Those, the offloaded and the evicted ones.
  std::shared_ptr<Margin> margin = {};

  std::shared_ptr<Account> offloaded = {};          ///< Chunks that have host memory instead.
  std::shared_ptr<HostChunkPool> host_chunks = {};  ///< Where that comes from.
  /// Whether what does not fit is to be offloaded, and so must leave the driver some room.
  std::shared_ptr<std::atomic<bool>> may_overflow = {};
};

}  // namespace vmm::detail
