#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/detail/quota/quota_impl.hpp"

namespace vmm::detail {

VMM_INLINE QuotaImpl::QuotaImpl(std::size_t limit, const QuotaImpl* parent)
    : account_(std::make_shared<Account>(limit, parent != nullptr ? parent->account_ : nullptr,
                                         "the quota")) {}

VMM_INLINE QuotaImpl QuotaImpl::named(std::string_view name, std::size_t limit) {
  QuotaImpl quota;
  quota.account_ = std::make_shared<Account>(
      make_process_local<SharedLedger>(name, limit, MemberFile::Joining::strict),
      "the quota \"" + std::string(name) + '"');
  SharedLedger::refuse_other_formats(name);
  return quota;
}

VMM_INLINE std::size_t QuotaImpl::limit() const { return account_->limit(); }

VMM_INLINE void QuotaImpl::set_limit(std::size_t bytes) const { account_->set_limit(bytes); }

VMM_INLINE std::size_t QuotaImpl::used() const { return account_->used(); }

VMM_INLINE std::size_t QuotaImpl::available() const { return account_->available(); }

}  // namespace vmm::detail
