#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"
#include "vmm/detail/quota/account.hpp"

namespace vmm::detail {

/// One kind of figure that this user's processes tell each other, for the machine and for each
/// cgroup with a limit.
struct HostMemoryTopic {
  const char* name;
  /// Counts within one arena, where a ledger cannot be opened.
  std::shared_ptr<Account> fallback = std::make_shared<Account>(unlimited, nullptr, "");
};

struct HostMemoryTopics {
  HostMemoryTopic claimed{"host "};       ///< Granted to backups, and not touched yet.
  HostMemoryTopic cached{"host cache "};  ///< Held by backups that can give way.
  HostMemoryTopic wanted{"host want "};   ///< What calls are waiting for.
};

/// A topic's ledger for each of some limits, and this object's own entry in all of them.
class HostMemoryLedgers {
 public:
  HostMemoryLedgers(const HostMemoryTopic& topic, const std::vector<HostMemoryLimit>& limits) {
    for (const HostMemoryLimit& limit : limits) {
      by_limit_.push_back(open(topic, limit.file));
      if (std::ranges::find(distinct_, by_limit_.back()) == distinct_.end()) {
        distinct_.push_back(by_limit_.back());
      }
    }
  }
  HostMemoryLedgers(const HostMemoryLedgers&) = delete;
  HostMemoryLedgers& operator=(const HostMemoryLedgers&) = delete;
  ~HostMemoryLedgers() {
    for (const auto& account : distinct_) account->refund(own_);
  }

  /// The sum of all entries under the limit with that index.
  [[nodiscard]] std::size_t total(std::size_t limit) const { return by_limit_[limit]->used(); }
  [[nodiscard]] const std::vector<std::shared_ptr<Account>>& accounts() const noexcept {
    return distinct_;
  }

  [[nodiscard]] std::size_t own() const noexcept { return own_; }
  void set_own(std::size_t bytes) {
    for (const auto& account : distinct_) {
      account->charge(excess(bytes, own_));  // They have no limit.
      account->refund(excess(own_, bytes));
    }
    own_ = bytes;
  }

 private:
  /// The ledger is named by the inode of the kernel's file, which is the same in every container.
  /// The null character sets the name apart from those of users' quotas.
  static std::shared_ptr<Account> open(const HostMemoryTopic& topic, const std::string& file) try {
    const FileDescriptor opened{::open(file.c_str(), O_RDONLY | O_CLOEXEC), "open"};
    struct stat status{};
    if (::fstat(opened.get(), &status) != 0) return topic.fallback;
    const std::string name = '\0' + (topic.name + std::to_string(status.st_ino));
    // These are opened often, and bind nobody to a limit.
    return std::make_shared<Account>(
        make_process_local<SharedLedger>(name, unlimited, MemberFile::Joining::best_effort), "");
  } catch (const Error&) {
    return topic.fallback;
  }

  std::vector<std::shared_ptr<Account>> by_limit_;
  std::vector<std::shared_ptr<Account>> distinct_;
  std::size_t own_ = 0;
};

/// Reads the kernel's figures for `limits` again. One that has been lifted no longer binds.
inline void refresh(std::vector<HostMemoryLimit>& limits) {
  const std::vector<HostMemoryLimit> now = host_memory_limits();
  for (HostMemoryLimit& limit : limits) {
    const auto same = std::ranges::find(now, limit.file, &HostMemoryLimit::file);
    if (same != now.end()) {
      limit = *same;
    } else {
      limit.available = unlimited;
    }
  }
}

}  // namespace vmm::detail
