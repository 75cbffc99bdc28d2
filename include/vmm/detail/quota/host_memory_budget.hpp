#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/quota/account.hpp"
#include "vmm/detail/quota/host_memory_ledgers.hpp"

namespace vmm::detail {

/// Host memory that a `HostMemoryBudget` has granted and that is not touched yet. Thread-safe.
class HostMemoryClaim {
 public:
  HostMemoryClaim(std::vector<std::shared_ptr<Account>> accounts, std::size_t bytes)
      : accounts_(std::move(accounts)), left_(bytes) {
    for (const auto& account : accounts_) account->charge(bytes);  // They have no limit.
  }
  HostMemoryClaim(const HostMemoryClaim&) = delete;
  HostMemoryClaim& operator=(const HostMemoryClaim&) = delete;
  ~HostMemoryClaim() { refund(left_); }

  /// For bytes that have been touched, and so show in the kernel's figures.
  void refund(std::size_t bytes) noexcept {
    left_ -= bytes;
    for (const auto& account : accounts_) account->refund(bytes);
  }

 private:
  const std::vector<std::shared_ptr<Account>> accounts_;
  std::atomic<std::size_t> left_;
};

/// Decides whether host memory can be had, for one call.
///
/// Linux grants any request and kills on first touch, and its figures leave out what is not touched
/// yet. So for the machine, and for each cgroup with a limit, this user's processes count their
/// claims in a shared ledger.
class HostMemoryBudget {
 public:
  /// `topics` must outlive this.
  explicit HostMemoryBudget(const HostMemoryTopics& topics)
      : topics_(topics), limits_(host_memory_limits()), claimed_(topics.claimed, limits_) {}

  /// By the kernel's figures as last read, less the claims as they are now.
  [[nodiscard]] std::size_t available() const {
    std::size_t least = unlimited;
    for (std::size_t i = 0; i < limits_.size(); ++i) least = std::min(least, available_under(i));
    return least;
  }

  /// The same if all cached backups gave way.
  [[nodiscard]] std::size_t available_with_caches() const {
    const HostMemoryLedgers cached{topics_.cached, limits_};
    std::size_t least = unlimited;
    for (std::size_t i = 0; i < limits_.size(); ++i) {
      least = std::min(least, std::min(available_under(i), largest_size) + cached.total(i));
    }
    return least;
  }

  /// Has cached backups give way, in any arena of this user, and waits until `wanted` bytes are
  /// available or no cache is left. It asks nothing of them if not even `required` bytes would be.
  void wait_for_caches(std::size_t wanted, std::size_t required) {
    if (wanted <= available()) return;
    using Clock = std::chrono::steady_clock;
    const HostMemoryLedgers cached{topics_.cached, limits_};
    HostMemoryLedgers requests{topics_.wanted, limits_};
    std::size_t least_left = unlimited;
    for (auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
      // A cache leaves its ledger after its memory has gone, so the kernel's figures are read last.
      const std::vector<std::size_t> in_caches = totals_of(cached);
      refresh(limits_);
      std::size_t left = 0;
      for (std::size_t i = 0; i < limits_.size(); ++i) {
        if (excess(required, available_under(i)) > in_caches[i]) return;
        if (wanted > available_under(i)) left += in_caches[i];
      }
      if (left == 0) return;
      if (left < least_left) deadline = Clock::now() + patience;
      least_left = std::min(least_left, left);
      requests.set_own(wanted);
      std::this_thread::sleep_for(std::chrono::milliseconds{2});
    }
  }

  /// Counts the claim first and checks it afterwards, so two callers cannot both get the last
  /// bytes.
  [[nodiscard]] std::shared_ptr<HostMemoryClaim> claim(std::size_t bytes, const char* operation) {
    while (true) {
      const std::size_t room = available();
      if (bytes > room) throw OutOfMemory(Resource::host, operation, bytes, room);
      auto claim = std::make_shared<HostMemoryClaim>(claimed_.accounts(), bytes);
      if (bytes == 0 || all_claims_fit()) return claim;
    }
  }

 private:
  /// For caches that do not shrink: their process may be stopped, or its device busy.
  static constexpr std::chrono::seconds patience{10};

  [[nodiscard]] std::size_t available_under(std::size_t limit) const {
    return excess(limits_[limit].available, claimed_.total(limit) + limits_[limit].headroom());
  }

  [[nodiscard]] std::vector<std::size_t> totals_of(const HostMemoryLedgers& ledgers) const {
    std::vector<std::size_t> totals(limits_.size());
    for (std::size_t i = 0; i < totals.size(); ++i) totals[i] = ledgers.total(i);
    return totals;
  }

  /// Reads the claims before the kernel's figures, so a page that is touched in between is counted
  /// twice rather than not at all.
  bool all_claims_fit() {
    const std::vector<std::size_t> claimed = totals_of(claimed_);
    refresh(limits_);
    for (std::size_t i = 0; i < limits_.size(); ++i) {
      if (claimed[i] + limits_[i].headroom() > limits_[i].available) return false;
    }
    return true;
  }

  const HostMemoryTopics& topics_;
  std::vector<HostMemoryLimit> limits_;
  HostMemoryLedgers claimed_;
};

}  // namespace vmm::detail
