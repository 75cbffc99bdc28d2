#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vmm/any_backend.hpp"
#include "vmm/mapping.hpp"

namespace vmm::detail {

/// Waits for the announced captures on `devices`, in one order for all callers.
inline CaptureExclusions exclude_captures_on(std::vector<AnyDevice> devices) {
  std::ranges::sort(devices, {}, &AnyDevice::ordinal);
  CaptureExclusions exclusions;
  for (const AnyDevice& device : devices) {
    exclusions.push_back(captures_of(device).enter(CaptureQueue::Kind::call));
  }
  return exclusions;
}

/// Which devices may do what with some memory.
class AccessList {
 public:
  explicit AccessList(const AnyDevice& owner, Access access = Access::read_write)
      : grants_{{owner, access}} {}

  [[nodiscard]] AccessList with(const AnyDevice& device, Access access) const {
    const AnyDevice& owner = grants_.front().device;
    if (!device.can_access(owner)) {
      fail(Cause::unavailable, "set_access: device " + std::to_string(device.ordinal()) +
                                   " cannot reach device " + std::to_string(owner.ordinal()));
    }
    AccessList changed = *this;
    for (Grant& grant : changed.grants_) {
      if (grant.device != device) continue;
      grant.access = access;
      return changed;
    }
    changed.grants_.push_back({device, access});
    return changed;
  }

  /// The same grants, but none counts for more than `limit`.
  [[nodiscard]] AccessList limited_to(Access limit) const {
    AccessList changed = *this;
    changed.limit_ = limit;
    return changed;
  }

  /// Changes a mapping from the `old` list, with no call for a device that keeps its own.
  void apply(Mapping<AnyBackend>& mapping, const AccessList& old) const {
    if (!mapping) return;
    for (const Grant& grant : grants_) {
      if (of(grant.device) != old.of(grant.device)) {
        mapping.set_access(grant.device, of(grant.device));
      }
    }
    for (const Grant& grant : old.grants_) {
      if (find(grant.device) == nullptr && old.of(grant.device) != Access::none) {
        mapping.set_access(grant.device, Access::none);
      }
    }
  }

  /// Waits for all work on the owner and its peers.
  void synchronize() const {
    for (const Grant& grant : grants_) grant.device.synchronize();
  }

  /// Adds the owner and the peers that `devices` lacks.
  void add_devices_to(std::vector<AnyDevice>& devices) const {
    for (const Grant& grant : grants_) {
      if (std::ranges::count(devices, grant.device) == 0) devices.push_back(grant.device);
    }
  }

  // These two give nothing if an announced capture is in the way on the owner or on a peer.

  [[nodiscard]] std::optional<CaptureExclusions> try_exclude_captures() const {
    return exclude_on_each([](CaptureQueue& captures) { return captures.try_exclude(); });
  }
  /// `task` then runs after that capture.
  template <class Task>
  [[nodiscard]] std::optional<CaptureExclusions> exclude_captures_or_postpone(Task task) const {
    return exclude_on_each(
        [&](CaptureQueue& captures) { return captures.exclude_or_postpone(task); });
  }

  /// Whether every device may do the same under both.
  friend bool operator==(const AccessList& a, const AccessList& b) {
    const auto agree = [&](const Grant& grant) { return a.of(grant.device) == b.of(grant.device); };
    return std::ranges::all_of(a.grants_, agree) && std::ranges::all_of(b.grants_, agree);
  }

 private:
  struct Grant {
    AnyDevice device;
    Access access;
  };

  template <class Exclude>
  [[nodiscard]] std::optional<CaptureExclusions> exclude_on_each(Exclude exclude) const {
    CaptureExclusions exclusions;
    for (const Grant& grant : grants_) {
      std::optional<CaptureQueue::Place> place = exclude(captures_of(grant.device));
      if (!place) return std::nullopt;
      exclusions.push_back(std::move(*place));
    }
    return exclusions;
  }

  [[nodiscard]] const Grant* find(const AnyDevice& device) const {
    for (const Grant& grant : grants_) {
      if (grant.device == device) return &grant;
    }
    return nullptr;
  }

  [[nodiscard]] Access of(const AnyDevice& device) const {
    const Grant* grant = find(device);
    return grant != nullptr ? std::min(grant->access, limit_) : Access::none;
  }

  std::vector<Grant> grants_;  // The owner comes first.
  Access limit_ = Access::read_write;
};

}  // namespace vmm::detail
