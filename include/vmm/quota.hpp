#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/detail/quota/account.hpp"
#include "vmm/size.hpp"

namespace vmm {

class Quota;

namespace detail {
inline std::shared_ptr<Account> account_of(const Quota& quota);
}

/// A limit on resident device memory. Copies share one account, and all calls are thread-safe.
/// Whole pages are charged, from when they are created until they are given back, so paused memory
/// is not.
class Quota {
 public:
  Quota() : Quota(unlimited) {}
  explicit Quota(std::size_t limit)
      : account_(std::make_shared<detail::Account>(limit, nullptr, "the quota")) {}
  /// What is charged to this quota is charged to `parent` as well, and must fit both.
  Quota(std::size_t limit, const Quota& parent)
      : account_(std::make_shared<detail::Account>(limit, parent.account_, "the quota")) {}

  // Moving copies, so that no handle is ever empty.
  Quota(const Quota&) = default;
  Quota& operator=(const Quota&) = default;
  ~Quota() = default;

  /// The quota of that name among this user's processes on this machine. `limit` applies if no
  /// living process has it open; otherwise the present limit stays. A process's share comes back
  /// when it ends, however it ends.
  [[nodiscard]] static Quota named(std::string_view name, std::size_t limit) {
    return Quota{std::make_shared<detail::Account>(
        detail::make_process_local<detail::SharedLedger>(name, limit),
        "the quota \"" + std::string(name) + '"')};
  }

  [[nodiscard]] std::size_t limit() const { return account_->limit(); }
  /// A limit below `used()` takes nothing away: it refuses more until enough is given back.
  void set_limit(std::size_t bytes) const { account_->set_limit(bytes); }
  [[nodiscard]] std::size_t used() const { return account_->used(); }
  /// What can still be charged, parents included.
  [[nodiscard]] std::size_t available() const { return account_->available(); }

 private:
  explicit Quota(std::shared_ptr<detail::Account> account) : account_(std::move(account)) {}
  friend std::shared_ptr<detail::Account> detail::account_of(const Quota& quota);

  std::shared_ptr<detail::Account> account_;
};

inline std::shared_ptr<detail::Account> detail::account_of(const Quota& quota) {
  return quota.account_;
}

}  // namespace vmm
