#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "vmm/detail/base/one_string.hpp"
#include "vmm/detail/quota/quota_impl.hpp"
#include "vmm/error.hpp"
#include "vmm/size.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/quota/quota_impl-inl.hpp"
#endif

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
  explicit Quota(std::size_t limit) : impl_(limit, nullptr) {}
  /// What is charged to this quota is charged to `parent` as well, and must fit both.
  Quota(std::size_t limit, const Quota& parent) : impl_(limit, &parent.impl_) {}

  // Moving copies, so that no handle is ever empty.
  Quota(const Quota&) = default;
  Quota& operator=(const Quota&) = default;
  ~Quota() = default;

  /// The quota of that name among this user's processes on this machine. `limit` applies if no
  /// living process has it open; otherwise the present limit stays. A process's share comes back
  /// when it ends, however it ends. Throws if a version of vmm with another format has it open,
  /// or after 30 seconds if a process was stopped just while it opened or closed it.
  [[nodiscard]] static Quota named(detail::OneString name, std::size_t limit) {
    return Quota{detail::QuotaImpl::named(name, limit)};
  }

  [[nodiscard]] std::size_t limit() const { return impl_.limit(); }
  /// A limit below `used()` takes nothing away: it refuses more until enough is given back.
  void set_limit(std::size_t bytes) const { impl_.set_limit(bytes); }
  [[nodiscard]] std::size_t used() const { return impl_.used(); }
  /// What can still be charged, parents included.
  [[nodiscard]] std::size_t available() const { return impl_.available(); }

 private:
  explicit Quota(detail::QuotaImpl impl) : impl_(std::move(impl)) {}
  friend std::shared_ptr<detail::Account> detail::account_of(const Quota& quota);

  detail::QuotaImpl impl_;
};

inline std::shared_ptr<detail::Account> detail::account_of(const Quota& quota) {
  return quota.impl_.account();
}

}  // namespace vmm
