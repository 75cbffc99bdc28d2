#pragma once

#include <memory>

#include "vmm/detail/quota/account.hpp"

namespace vmm::detail {

class Margin;

/// Where the chunks of a region are counted. Each may be null.
struct Accounts {
  std::shared_ptr<Account> resident = {};   ///< Chunks that have physical memory.
  std::shared_ptr<Account> committed = {};  ///< Those, and the evicted ones.
  std::shared_ptr<Margin> margin = {};
};

}  // namespace vmm::detail
