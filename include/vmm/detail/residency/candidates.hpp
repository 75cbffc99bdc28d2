#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "vmm/detail/residency/eviction_cost.hpp"
#include "vmm/detail/residency/residency_state.hpp"
#include "vmm/eviction_rank.hpp"

namespace vmm::detail {

/// Which models give back memory. All but the last give back all of theirs.
struct EvictionPlan {
  std::vector<Model*> victims = {};
  std::size_t bytes = unlimited;
};

/// Models of a lower rank give back their memory first. It needs the lock.
inline EvictionRank rank_of(const ResidencyState& state, const Model& model, Seconds now) {
  double cost = 0;
  double total = 0;
  for (const std::string& tag : model.tags.names()) {
    const auto bytes = static_cast<double>(state.allocator().stats(tag).live_bytes);
    cost += bytes * return_cost(*state.arena.state()->options_of(tag));
    total += bytes;
  }
  const bool has_failed_lately = state.wakes < model.last_resort_until;
  return {.is_last_resort = model.is_in_minimum_stay(now) || !model.unfinished_work.empty() ||
                            model.wake || has_failed_lately,
          .priority = model.options.priority,
          .cost = model.demand.at(state.wakes) * (cost / std::max(total, 1.0)),
          .last_use = model.last_use};
}

/// The models that could make room, as they are at one moment. It is made and used under the lock,
/// and in a `Turn`.
class Candidates {
 public:
  /// An allocation cannot wait, so it overrides minimum stays and work that is left on streams.
  enum class For { wake, allocation };

  /// `wanted`, which may be null, and the models named in `failed` are left out.
  Candidates(ResidencyState& state, const Model* wanted, For purpose,
             const std::set<std::string>& failed = {}) {
    const Seconds now = steady_now();
    std::set<const Model*> seen{nullptr, wanted};
    for (const std::string& tag : state.allocator().resident_tags()) {
      Model* owner = state.models.owner_of(tag);
      if (!seen.insert(owner).second) continue;
      Model& model = *owner;
      if (model.options.pinned || failed.contains(model.name)) continue;
      const std::size_t bytes = state.allocator().stats(model.tags).resident_bytes;
      if (bytes == 0 || state.allocator().is_exported(model.tags)) continue;
      if (purpose == For::wake && model.is_in_minimum_stay(now)) {
        staying_bytes += bytes;
      } else if (model.is_in_use() || (purpose == For::wake && !model.unfinished_work.empty())) {
        busy_bytes += bytes;
      } else {
        idle_bytes += bytes;
        idle_.emplace(rank_of(state, model, now), Idle{&model, bytes});
      }
    }
  }

  /// Gives back `bytes`, or else `idle_bytes`.
  [[nodiscard]] EvictionPlan plan(std::size_t bytes) const {
    EvictionPlan plan{{}, bytes};
    for (const auto& [rank, idle] : idle_) {
      if (bytes == 0) break;
      plan.victims.push_back(idle.model);
      bytes = excess(bytes, idle.bytes);
    }
    return plan;
  }

  [[nodiscard]] std::size_t all_bytes() const noexcept {
    return idle_bytes + busy_bytes + staying_bytes;
  }

  /// Whether the others could give back `bytes`, now or later, without one of the idle models.
  [[nodiscard]] bool can_spare_one(std::size_t bytes) const noexcept {
    return std::ranges::any_of(
        idle_, [&](const auto& entry) { return all_bytes() - entry.second.bytes >= bytes; });
  }

  std::size_t idle_bytes = 0;     ///< These can go now.
  std::size_t busy_bytes = 0;     ///< These once their leases have ended.
  std::size_t staying_bytes = 0;  ///< These not before their minimum stay is over.

 private:
  struct Idle {
    Model* model;
    std::size_t bytes;
  };

  std::multimap<EvictionRank, Idle> idle_;
};

}  // namespace vmm::detail
