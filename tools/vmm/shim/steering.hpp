#pragma once

// The settings that `vmm set` changes. They are kept in the group's ledger, so that they hold for
// all processes of the program, also for those that start later.

#include <cstddef>
#include <deque>
#include <mutex>

#include "common/event_log.hpp"
#include "common/group_ledger.hpp"
#include "shim/cuda_device.hpp"

namespace vmm::run {

/// It is thread-safe.
class Steering {
 public:
  Steering(Status& status, const std::deque<Device>& devices)
      : status_(status), devices_(devices) {}

  void set_priority(int priority) {
    ledger_.changes().priority.set(priority);
    publish();
    log_event("set", {{"priority", priority}});
  }

  void set_limit(std::size_t bytes) {
    ledger_.changes().limit.set(bytes);
    publish();
    log_event("set", {bytes == unlimited ? EventField{"limit_bytes", nullptr}
                                         : EventField{"limit_bytes", bytes}});
  }

  /// Puts them in this process's status. Another process may have changed them, so call it often.
  void publish() {
    const std::lock_guard lock{mutex_};
    status_.priority = ledger_.changes().priority.value_or(settings().priority);
    for (const Device& device : devices_) device.status().limit = device.limit().bytes();
  }

 private:
  Status& status_;
  const std::deque<Device>& devices_;
  GroupLedger& ledger_ = GroupLedger::of(Token{settings().group});
  std::mutex mutex_;
};

}  // namespace vmm::run
