#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/detail/quota/shared_ledger.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// A limit and the bytes charged against it. A charge must fit the parent too. Lock-free.
class Account {
 public:
  /// `label` and `resource` are what an `OutOfMemory` from this account says.
  Account(std::size_t limit, std::shared_ptr<Account> parent, std::string label,
          Resource resource = Resource::quota)
      : limit_(limit), parent_(std::move(parent)), label_(std::move(label)), resource_(resource) {}

  Account(std::shared_ptr<SharedLedger> ledger, std::string label)
      : ledger_(std::move(ledger)), label_(std::move(label)) {}

  [[nodiscard]] std::size_t limit() const { return ledger_ ? ledger().limit() : limit_; }
  void set_limit(std::size_t bytes) { (ledger_ ? ledger().limit() : limit_) = bytes; }
  [[nodiscard]] std::size_t used() const { return ledger_ ? ledger().used() : used_.load(); }
  /// The room under this limit alone.
  [[nodiscard]] std::size_t room() const { return excess(limit(), used()); }

  /// The room under this limit and those above it.
  [[nodiscard]] std::size_t available() const {
    std::size_t least = unlimited;
    for (const Account* a = this; a != nullptr; a = a->parent_.get()) {
      if (a->limit() != unlimited) least = std::min(least, a->room());
    }
    return least;
  }

  /// The least of this limit and those above it.
  [[nodiscard]] std::size_t capacity() const {
    return std::min(limit(), parent_ ? parent_->capacity() : unlimited);
  }

  void charge(std::size_t bytes) {
    for (Account* a = this; a != nullptr; a = a->parent_.get()) {
      if (a->ledger_) static_cast<void>(a->ledger());
    }
    for (Account* a = this; a != nullptr; a = a->parent_.get()) {
      if (a->try_charge_here(bytes)) continue;
      for (Account* below = this; below != a; below = below->parent_.get()) {
        below->refund_here(bytes);
      }
      a->refuse(bytes);
    }
  }

  void refund(std::size_t bytes) noexcept {
    for (Account* a = this; a != nullptr; a = a->parent_.get()) a->refund_here(bytes);
  }

  /// An account with no limit of its own, and the same parent.
  [[nodiscard]] std::shared_ptr<Account> make_sibling() const {
    return std::make_shared<Account>(unlimited, parent_, "");
  }

  /// Takes over charged bytes from an account with the same parent, which sees no change.
  void take_over(Account& sibling, std::size_t bytes) {
    if (!try_charge_here(bytes)) refuse(bytes);
    sibling.refund_here(bytes);
  }

 private:
  [[noreturn]] void refuse(std::size_t bytes) const {
    throw OutOfMemory(resource_, label_ + " of " + format_size(limit()), bytes, room());
  }

  [[nodiscard]] SharedLedger& ledger() const {
    if (!Process::is(generation_)) {
      fail(Cause::invalid_state, "a forked child must open " + label_ + " for itself");
    }
    return *ledger_;
  }

  bool try_charge_here(std::size_t bytes) noexcept {
    if (ledger_) return ledger_->try_charge(bytes);
    std::size_t used = used_;
    while (bytes <= excess(limit_, used)) {
      if (used_.compare_exchange_weak(used, used + bytes)) return true;
    }
    return false;
  }

  void refund_here(std::size_t bytes) noexcept {
    if (!ledger_) {
      used_ -= bytes;
    } else if (Process::is(generation_)) {
      ledger_->refund(bytes);
    }
  }

  std::atomic<std::size_t> limit_{0};
  std::atomic<std::size_t> used_{0};
  std::shared_ptr<SharedLedger> ledger_;  // If set, it stands in for the two counters.
  Process::Generation generation_ = Process::generation();
  std::shared_ptr<Account> parent_;
  std::string label_;
  Resource resource_ = Resource::quota;
};

/// Bytes that stay charged to an account until this is destroyed.
class Charge {
 public:
  Charge() = default;
  /// A null account is never charged.
  Charge(std::shared_ptr<Account> account, std::size_t bytes)
      : account_(std::move(account)), bytes_(bytes) {
    if (account_ && bytes != 0) account_->charge(bytes);
  }
  Charge(Charge&& other) noexcept = default;
  Charge& operator=(Charge other) noexcept {
    std::swap(account_, other.account_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Charge() {
    if (account_) account_->refund(bytes_);
  }

  /// For when `account` has taken the bytes over.
  void refund_to(std::shared_ptr<Account> account) noexcept { account_ = std::move(account); }

  /// Has an account with the same parent take the bytes over. If they do not fit, nothing changes.
  void move_to(std::shared_ptr<Account> sibling) {
    sibling->take_over(*account_, bytes_);
    refund_to(std::move(sibling));
  }

  /// Moves some of the bytes into a charge of their own.
  [[nodiscard]] Charge split(std::size_t bytes) noexcept {
    Charge part;
    part.account_ = account_;
    part.bytes_ = bytes;
    bytes_ -= bytes;
    return part;
  }

 private:
  std::shared_ptr<Account> account_;
  std::size_t bytes_ = 0;
};

}  // namespace vmm::detail
