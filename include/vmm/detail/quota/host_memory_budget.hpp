#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/detail/quota/account.hpp"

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
  ~HostMemoryClaim() { release(left_); }

  /// For bytes that have been touched, and so show in the kernel's figures.
  void release(std::size_t bytes) noexcept {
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
  /// `fallback`, which has no limit, counts the claims where a ledger cannot be opened.
  explicit HostMemoryBudget(const std::shared_ptr<Account>& fallback) {
    for (HostMemoryLimit& limit : host_memory_limits()) {
      std::shared_ptr<Account> claims = open_ledger(limit.file, fallback);
      if (std::ranges::find(accounts_, claims) == accounts_.end()) {
        accounts_.push_back(claims);
      }
      limits_.push_back({std::move(limit), std::move(claims)});
    }
  }

  /// By the kernel's figures as last read, less the claims as they are now.
  [[nodiscard]] std::size_t available() const {
    std::size_t least = unlimited;
    for (const Limit& limit : limits_) {
      least = std::min(least, excess(limit.kernel.available, limit.claims->used() + headroom));
    }
    return least;
  }

  /// Counts the claim first and checks it afterwards, so two callers cannot both get the last
  /// bytes.
  [[nodiscard]] std::shared_ptr<HostMemoryClaim> claim(std::size_t bytes, const char* operation) {
    while (true) {
      const std::size_t room = available();
      if (bytes > room) throw OutOfMemory(Resource::host, operation, bytes, room);
      auto claim = std::make_shared<HostMemoryClaim>(accounts_, bytes);
      if (all_claims_fit()) return claim;
    }
  }

 private:
  /// Left for the rest of the process to go on working.
  static constexpr std::size_t headroom = 64_MiB;

  struct Limit {
    HostMemoryLimit kernel;
    std::shared_ptr<Account> claims;
  };

  /// The ledger is named by the inode of the kernel's file, which is the same in every container.
  /// The null character sets the name apart from those of users' quotas.
  static std::shared_ptr<Account> open_ledger(const std::string& file,
                                              const std::shared_ptr<Account>& fallback) try {
    const FileDescriptor opened{::open(file.c_str(), O_RDONLY | O_CLOEXEC), "open"};
    struct stat status{};
    if (::fstat(opened.get(), &status) != 0) return fallback;
    const std::string name = '\0' + ("host " + std::to_string(status.st_ino));
    return std::make_shared<Account>(make_process_local<SharedLedger>(name, unlimited), "");
  } catch (const Error&) {
    return fallback;
  }

  /// Reads the claims before the kernel's figures, so a page that is touched in between is counted
  /// twice rather than not at all.
  bool all_claims_fit() {
    std::vector<std::size_t> claimed;
    claimed.reserve(limits_.size());
    for (const Limit& limit : limits_) claimed.push_back(limit.claims->used());
    bool fit = true;
    for (const HostMemoryLimit& now : host_memory_limits()) {
      for (std::size_t i = 0; i < limits_.size(); ++i) {
        if (limits_[i].kernel.file != now.file) continue;
        limits_[i].kernel.available = now.available;
        fit = fit && claimed[i] + headroom <= now.available;
      }
    }
    return fit;
  }

  std::vector<Limit> limits_;
  std::vector<std::shared_ptr<Account>> accounts_;  // Those of `limits_`, each once.
};

}  // namespace vmm::detail
