#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/fence.hpp"
#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/residency/eviction_cost.hpp"
#include "vmm/residency_options.hpp"

namespace vmm::detail {

inline Seconds steady_now() noexcept { return std::chrono::steady_clock::now().time_since_epoch(); }

inline std::string quoted_model(std::string_view name) {
  return "model \"" + std::string(name) + '"';
}

class Model;

/// A request to make a model awake, which all who want the model share. The residency's lock guards
/// it.
struct Wake {
  enum class Phase { queued, running, mapped, ended };

  Model* model = nullptr;
  std::vector<ByteRange> order;
  std::size_t waiters = 0;    ///< None if it is only a hint.
  bool is_prefetch = false;   ///< It stays in the queue without waiters.
  bool may_overtake = false;  ///< The front of the queue may be waiting for one of its waiters.
  bool is_blocked = false;    ///< Its last attempt found that it has to wait.

  std::size_t attempts = 0;     ///< Those that ran out of room.
  std::size_t extra_bytes = 0;  ///< Room to make beyond what the counters call for.
  bool has_trimmed = false;

  /// A swap has failed, perhaps for a victim's sake. So each is now evicted by a call of its own.
  bool evicts_separately = false;
  std::set<std::string> failed_victims;
  std::exception_ptr eviction_failure;  ///< Of the last of those.

  Phase phase = Phase::queued;
  bool was_needed = false;               ///< The model was not awake when its turn came.
  std::shared_ptr<Operation> operation;  ///< From `Phase::mapped` on.
  std::exception_ptr failure;
};

/// One model of a residency, whose lock guards all that is not `const`.
class Model {
 public:
  using TagStates = std::vector<std::shared_ptr<TagState>>;

  Model(std::string_view model_name, Tags its_tags, TagStates states)
      : name(model_name), tags(std::move(its_tags)), states_(std::move(states)) {}

  [[nodiscard]] bool is_resident() const noexcept {
    return std::ranges::none_of(states_, [](const auto& state) { return state->is_paused(); });
  }

  [[nodiscard]] bool awaits_hook() const noexcept {
    return std::ranges::any_of(states_, [](const auto& state) { return state->awaits_hook(); });
  }

  [[nodiscard]] bool may_overflow() const noexcept {
    return std::ranges::any_of(states_, [](const auto& state) { return state->may_overflow(); });
  }

  /// Its tags may have been removed and made again. The old states are left in `states`.
  void refresh(TagStates& states) noexcept {
    if (leases_.empty()) states_.swap(states);
  }

  [[nodiscard]] std::size_t leases() const noexcept { return leases_.size(); }

  /// Whether this thread took a lease that lives, and whose number is below `number`.
  [[nodiscard]] bool has_lease_of_this_thread_before(std::uint64_t number) const noexcept {
    return std::ranges::any_of(leases_, [&](const LeaseRecord& lease) {
      return lease.number < number && lease.thread == std::this_thread::get_id();
    });
  }

  /// Fails if another call is changing one of the tags. It does not ask whether they are resident.
  [[nodiscard]] bool try_add_lease(std::uint64_t number) {
    leases_.push_back({number, std::this_thread::get_id()});
    if (leases_.size() > 1) return true;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (states_[i]->lease_flag().try_lease()) continue;
      while (i != 0) states_[--i]->lease_flag().end_lease();
      leases_.pop_back();
      return false;
    }
    return true;
  }

  void remove_lease(std::uint64_t number) noexcept {
    *std::ranges::find(leases_, number, &LeaseRecord::number) = leases_.back();
    leases_.pop_back();
    if (!leases_.empty()) return;
    for (const auto& state : states_) state->lease_flag().end_lease();
  }

  /// Whether it has a lease, or its wake has ended and a waiter is about to take one.
  [[nodiscard]] bool is_in_use() const noexcept { return !leases_.empty() || promised_leases != 0; }

  [[nodiscard]] bool is_in_minimum_stay(Seconds now) const noexcept {
    return now - woken_at < options.minimum_stay;
  }

  void forget_finished_work(const FenceProgress& progress) {
    FenceSet left;
    for (const Fence fence : unfinished_work) {
      if (!progress.has_passed(fence)) left.add(fence);
    }
    unfinished_work = std::move(left);
  }

  /// Copied from the device so far, by any call.
  [[nodiscard]] std::size_t saved_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const auto& state : states_) bytes += state->saved_bytes();
    return bytes;
  }

  const std::string name;
  const Tags tags;
  ModelOptions options;  ///< Set by `ModelTable::configure`.
  ModelStats counters;   ///< Those that `stats` does not work out.

  std::shared_ptr<Wake> wake;  ///< One that has not ended.
  std::size_t promised_leases = 0;
  bool is_being_evicted = false;
  /// After its eviction has failed, it goes last until there have been this many wakes.
  std::uint64_t last_resort_until = 0;
  /// The room that was too little for any more of its overflowed memory.
  std::size_t insufficient_room = 0;
  FenceSet unfinished_work;  ///< Of leases that ended in stream order.

  Demand demand;
  Seconds last_use = steady_now();
  Seconds woken_at = -forever;
  Seconds idle_check = forever;  ///< Set by `ModelTable::schedule_idle_check`.

 private:
  struct LeaseRecord {
    std::uint64_t number;
    std::thread::id thread;  ///< The one that took it.
  };

  TagStates states_;
  std::vector<LeaseRecord> leases_;
};

}  // namespace vmm::detail
