#pragma once

#include <memory>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

class Account;
class Margin;

/// Where the chunks of a region are counted. Each may be null.
struct Accounts {
  std::shared_ptr<Account> resident = {};   ///< Chunks that have physical memory.
  std::shared_ptr<Account> committed = {};  ///< Those, and the evicted ones.
  std::shared_ptr<Margin> margin = {};
};

}  // namespace vmm::detail
