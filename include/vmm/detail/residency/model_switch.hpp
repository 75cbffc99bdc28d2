#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/residency/candidates.hpp"
#include "vmm/detail/residency/residency_state.hpp"

namespace vmm::detail {

/// Carries out an `EvictionPlan`, and perhaps a wake at the same time, as one operation of the
/// arena. It is made, run and destroyed under the lock and in a `Turn`, and gives up the lock while
/// it runs.
class ModelSwitch final : private OperationObserver {
 public:
  /// `wake` may be null.
  ModelSwitch(ResidencyState& state, ResidencyState::StateLock& lock, EvictionPlan plan, Wake* wake)
      : state_(state), lock_(lock), plan_(std::move(plan)), wake_(wake) {
    for (Model* model : plan_.victims) {
      victims_.push_back({model, resident_bytes(*model), model->saved_bytes()});
    }
    for (Model* model : plan_.victims) model->is_being_evicted = true;
  }
  ModelSwitch(const ModelSwitch&) = delete;
  ModelSwitch& operator=(const ModelSwitch&) = delete;

  ~ModelSwitch() override {
    for (Model* model : plan_.victims) model->is_being_evicted = false;
    state_.waiters_changed.notify_all();
  }

  Report run() {
    try {
      const Report report = ResidencyState::unlocked(lock_, [&] { return run_under_host_cap(); });
      count(false);
      return report;
    } catch (...) {
      count(true);
      throw;
    }
  }

  /// After `run`: whether the victims have given back all that they were to.
  [[nodiscard]] bool has_made_room() const {
    std::size_t before = 0;
    std::size_t given = 0;
    for (const Victim& victim : victims_) {
      before += victim.resident_before;
      given += excess(victim.resident_before, resident_bytes(*victim.model));
    }
    return given >= std::min(before, plan_.bytes);
  }

 private:
  static constexpr std::uint64_t wakes_to_retry = 32;

  struct Victim {
    Model* model;
    std::size_t resident_before;
    std::size_t saved_before;
  };

  [[nodiscard]] std::size_t resident_bytes(const Model& model) const {
    return state_.allocator().stats(model.tags).resident_bytes;
  }

  void count(bool has_failed) const {
    for (const Victim& victim : victims_) {
      Model& model = *victim.model;
      const bool has_given = !model.is_resident() && resident_bytes(model) < victim.resident_before;
      model.counters.evictions += has_given ? 1 : 0;
      model.counters.saved_bytes += model.saved_bytes() - victim.saved_before;
      model.last_resort_until = has_failed && !has_given ? state_.wakes + wakes_to_retry : 0;
    }
  }

  /// If the new backups do not fit under the cap, older ones go to disk. If there are none, the new
  /// ones do.
  Report run_under_host_cap() {
    for (bool spills = false;;) {
      try {
        return run_once(spills);
      } catch (const OutOfMemory& error) {
        const Account& cap = *state_.arena.state()->backup_context().host_memory().cap();
        if (spills || is_mapped_ || error.resource() != Resource::host || cap.limit() == unlimited)
          throw;
        spills = !move_backups_to_disk(shortfall_of(error));
      }
    }
  }

  /// The models that are paused, with the one that will be missed least first.
  [[nodiscard]] std::multimap<EvictionRank, const Model*> paused_models() const {
    std::multimap<EvictionRank, const Model*> paused;
    const std::lock_guard lock{state_.mutex};
    const Seconds now = steady_now();
    for (const auto& [name, model] : state_.models) {
      if (model.is_resident() || (wake_ != nullptr && &model == wake_->model)) continue;
      paused.emplace(rank_of(state_, model, now), &model);
    }
    return paused;
  }

  /// Returns whether it has moved any. A model whose backups cannot be moved is passed over.
  [[nodiscard]] bool move_backups_to_disk(std::size_t bytes) const {
    std::size_t moved = 0;
    for (const auto& entry : paused_models()) {
      if (moved >= bytes) break;
      state_.device().quietly(
          [&] { moved += state_.arena.move_backups(entry.second->tags, Storage::disk); });
    }
    return moved != 0;
  }

  Report run_once(bool spills) {
    std::vector<std::string> names;
    ReleaseLimit limit{plan_.bytes};
    for (const Model* model : plan_.victims) {
      if (model == plan_.victims.back()) limit.whole = names;
      for (const std::string& tag : model->tags.names()) names.push_back(tag);
    }
    const Tags out{std::move(names)};
    const TagSelection selection{plan_.victims.empty() ? nullptr : &out,
                                 wake_ != nullptr ? &wake_->model->tags : nullptr};
    operation_ =
        std::make_shared<Operation>(state_.arena.state(), selection,
                                    wake_ != nullptr ? wake_->order : std::span<const ByteRange>{});
    if (spills) operation_->spill_to_disk();
    return operation_->run({}, limit, this);
  }

  void on_stage(Stage stage) override {
    if (stage != Stage::mapped) return;
    is_mapped_ = true;
    const std::lock_guard lock{state_.mutex};
    wake_->was_needed = true;
    wake_->operation = operation_;
    wake_->phase = Wake::Phase::mapped;
    state_.waiters_changed.notify_all();
  }

  ResidencyState& state_;
  ResidencyState::StateLock& lock_;
  const EvictionPlan plan_;
  Wake* const wake_;
  std::vector<Victim> victims_;
  std::shared_ptr<Operation> operation_;
  bool is_mapped_ = false;
};

}  // namespace vmm::detail
