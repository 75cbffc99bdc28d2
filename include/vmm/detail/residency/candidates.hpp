#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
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
  std::vector<Model*> paused = {};  ///< Those whose backups can step down, in that order.
};

/// The models that could make room, as they are at one moment. It is made and used under the lock,
/// and in a `Turn`.
class Candidates {
 public:
  /// An allocation cannot wait, so it overrides minimum stays and work that is left on streams.
  enum class For { wake, allocation };

  /// `wanted` is left out, and may be null.
  Candidates(ResidencyState& state, const Model* wanted, For purpose) {
    const Seconds now = steady_now();
    for (auto& [name, model] : state.models) {
      if (&model == wanted) continue;
      const std::size_t bytes = state.allocator().stats(model.tags).resident_bytes;
      const bool is_staying = model.is_in_minimum_stay(now);
      const bool is_working = !model.unfinished_work.empty();
      const bool has_failed_lately = state.wakes < model.last_resort_until;
      const EvictionRank rank{
          .is_last_resort = is_staying || is_working || model.wake || has_failed_lately,
          .priority = model.options.priority,
          .cost = model.demand.at(state.wakes) * mean_return_cost(state, model),
          .last_use = model.last_use};
      if (!model.is_resident()) paused_.emplace(rank, &model);
      if (bytes == 0 || model.options.pinned || state.allocator().is_exported(model.tags)) continue;
      if (is_staying && purpose == For::wake) {
        staying_bytes += bytes;
      } else if (model.is_in_use() || (is_working && purpose == For::wake)) {
        busy_bytes += bytes;
      } else {
        idle_bytes += bytes;
        idle_.emplace(rank, Idle{&model, bytes});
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
    for (const auto& [rank, model] : paused_) plan.paused.push_back(model);
    return plan;
  }

  [[nodiscard]] EvictionPlan plan_for(Model& victim) const {
    return {{&victim}, unlimited, plan(0).paused};
  }

  std::size_t idle_bytes = 0;     ///< These can go now.
  std::size_t busy_bytes = 0;     ///< These once their leases have ended.
  std::size_t staying_bytes = 0;  ///< These not before their minimum stay is over.

 private:
  struct Idle {
    Model* model;
    std::size_t bytes;
  };

  static double mean_return_cost(const ResidencyState& state, const Model& model) {
    double cost = 0;
    double total = 0;
    for (const std::string& tag : model.tags.names()) {
      const auto bytes = static_cast<double>(state.allocator().stats(tag).live_bytes);
      cost += bytes * return_cost(*state.arena.state()->options_of(tag));
      total += bytes;
    }
    return cost / std::max(total, 1.0);
  }

  std::multimap<EvictionRank, Idle> idle_;
  std::multimap<EvictionRank, Model*> paused_;
};

}  // namespace vmm::detail
