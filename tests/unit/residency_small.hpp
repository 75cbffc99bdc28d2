#pragma once

#include <cstddef>
#include <future>
#include <string>
#include <utility>

#include "suite/residency_rig.hpp"
#include "unit/arena_small.hpp"

namespace vmm::test {

/// Bases, so that they are made before the residency and outlive it.
struct QuotaHolder {
  Quota quota{unlimited};
};
struct SmallRigHolder : QuotaHolder {
  explicit SmallRigHolder(ArenaOptions options) : small_rig((options.quota = quota, options)) {}

  SmallRig small_rig;
};

/// A residency on `small_machine`, with room for some pages.
struct SmallModels : SmallRigHolder, ResidencyRig<small::Fake> {
  explicit SmallModels(std::size_t room, ArenaOptions options = {})
      : SmallRigHolder(std::move(options)), ResidencyRig(small_rig, quota, room) {}

  void use(const std::string& name) { residency.acquire(name).end(); }

  [[nodiscard]] bool has_waiters(const std::string& name, std::size_t count = 1) const {
    return comes_true([&] { return residency.stats(name).waiters == count; });
  }

  /// Whether the model is awake, but gives a new caller no lease.
  [[nodiscard]] bool is_drained(const std::string& name) {
    return comes_true([&] {
      return std::async(std::launch::async,
                        [&] {
                          try {
                            residency.acquire(name, {.timeout = Seconds{0}}).end();
                            return false;
                          } catch (const Error&) {
                            return residency.stats(name).is_awake;
                          }
                        })
          .get();
    });
  }

  Faults& faults = small_rig.faults;
  PausableArena<small::Fake>& arena = small_rig.arena;
};

}  // namespace vmm::test
