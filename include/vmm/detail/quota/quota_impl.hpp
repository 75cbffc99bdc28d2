#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

class Account;

/// What a `Quota` forwards to: see there.
class QuotaImpl {
 public:
  /// `parent` may be null.
  QuotaImpl(std::size_t limit, const QuotaImpl* parent);
  [[nodiscard]] static QuotaImpl named(std::string_view name, std::size_t limit);

  [[nodiscard]] const std::shared_ptr<Account>& account() const noexcept { return account_; }

  [[nodiscard]] std::size_t limit() const;
  void set_limit(std::size_t bytes) const;
  [[nodiscard]] std::size_t used() const;
  [[nodiscard]] std::size_t available() const;

 private:
  QuotaImpl() = default;

  std::shared_ptr<Account> account_;
};

}  // namespace vmm::detail
