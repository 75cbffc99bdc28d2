#pragma once

#include <chrono>
#include <compare>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// The eviction policy: when memory is short, holders give it back in ascending order of their
/// ranks, until the shortfall is made up. A holder is a chunk in `PausableArena::release`, a model
/// in a `Residency`, and a process under `vmm run`. Each leaves at its default what it does not
/// know, or what is the same for all its holders.
struct EvictionRank {
  /// It is about to need its memory, so it gives only after all others.
  bool is_last_resort = false;
  int priority = 0;
  /// What evicting one of its bytes is expected to cost, in any unit that all holders share.
  double cost = 0;
  /// Since any moment that all holders share.
  std::chrono::duration<double> last_use{0};

  friend auto operator<=>(const EvictionRank&, const EvictionRank&) = default;
};

}  // namespace vmm
