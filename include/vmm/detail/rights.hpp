#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "vmm/device.hpp"
#include "vmm/mapping.hpp"

namespace vmm::detail {

/// Which devices may do what with some memory.
template <Backend B>
class Rights {
 public:
  explicit Rights(const Device<B>& owner, Access access = Access::read_write)
      : grants_{{owner, access}} {}

  [[nodiscard]] Rights with(const Device<B>& device, Access access) const {
    const Device<B>& owner = grants_.front().device;
    if (!device.can_access(owner)) {
      fail(Cause::unavailable, "set_access: device " + std::to_string(device.ordinal()) +
                                   " cannot reach device " + std::to_string(owner.ordinal()));
    }
    Rights changed = *this;
    for (Grant& grant : changed.grants_) {
      if (grant.device != device) continue;
      grant.access = access;
      return changed;
    }
    changed.grants_.push_back({device, access});
    return changed;
  }

  /// The same grants, but none counts for more than `most`.
  [[nodiscard]] Rights capped(Access most) const {
    Rights changed = *this;
    changed.most_ = most;
    return changed;
  }

  /// Changes a mapping that has the `old` rights, with no call for a device that keeps its own.
  void apply(Mapping<B>& mapping, const Rights& old) const {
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
  void settle() const {
    for (const Grant& grant : grants_) grant.device.synchronize();
  }

 private:
  struct Grant {
    Device<B> device;
    Access access;
  };

  [[nodiscard]] const Grant* find(const Device<B>& device) const {
    for (const Grant& grant : grants_) {
      if (grant.device == device) return &grant;
    }
    return nullptr;
  }

  [[nodiscard]] Access of(const Device<B>& device) const {
    const Grant* grant = find(device);
    return grant != nullptr ? std::min(grant->access, most_) : Access::none;
  }

  std::vector<Grant> grants_;  // The owner comes first.
  Access most_ = Access::read_write;
};

}  // namespace vmm::detail
