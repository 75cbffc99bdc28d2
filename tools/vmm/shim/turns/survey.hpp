#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/channel.hpp"
#include "common/free_memory.hpp"
#include "common/listing_cache.hpp"
#include "policy/snapshot.hpp"
#include "shim/cuda_device.hpp"

namespace vmm::run {

/// Bytes on each of this process's devices, by ordinal.
using Demand = std::vector<std::uint64_t>;

/// What a process has published, but for its memory.
inline policy::ProgramState state_of(const Status& status, const std::string& id) {
  policy::ProgramState state;
  static_cast<policy::Standing&>(state) = status.standing.load();
  state.id = std::hash<std::string>{}(id);
  state.group = std::hash<std::string_view>{}(status.group.view());
  state.priority = status.priority;
  state.is_asleep = status.state != State::awake;
  state.is_in_deep_sleep = status.state == State::deep;
  state.is_stopped = now() > status.heartbeat.load() + longest_heartbeat_gap;
  return state;
}

/// All processes' status files, read into the form that the policy takes. This process is the first
/// program, and its devices are the first GPUs.
class Survey {
 public:
  Survey(const Status& own, const std::string& own_id) {
    for (const DeviceStatus& device : devices_of(own)) number_of(device.uuid);
    add(own, own_id);
    processes_.push_back(nullptr);
    for (const Process& process : listing_->processes) {
      if (process.id == own_id) continue;
      add(*process.status, process.id);
      processes_.push_back(&process);
    }
    snapshot.programs[0].is_stopped = false;
    snapshot.now = now();
  }

  [[nodiscard]] const policy::ProgramState& self() const { return snapshot.programs[0]; }
  /// Not for the first program.
  [[nodiscard]] const Process& process(std::size_t program) const { return *processes_[program]; }
  [[nodiscard]] const Uuid& uuid(std::size_t gpu) const { return uuids_[gpu]; }

  /// Sets what this process wants, and reads the free memory there. Reading that after the statuses
  /// counts memory which is changing hands twice, rather than not at all.
  void set_demand(const Demand& demand, const std::deque<Device>& devices) {
    for (policy::Usage& usage : snapshot.programs[0].gpus) {
      usage.wanted = demand[usage.gpu];
      if (usage.wanted == 0) continue;
      const Device& device = devices[usage.gpu];
      const std::size_t free = device.free_bytes();
      // With no context there, it cannot tell, and goes by what the other waiters have seen.
      if (free != 0 || device.arena() != nullptr) snapshot.free[usage.gpu] = free;
      device.status().seen_free = snapshot.free[usage.gpu];
    }
  }

  /// Makes the other programs that `is_chosen` look at the plan now.
  void notify(const std::function<bool(const policy::ProgramState&)>& is_chosen) const noexcept {
    for (std::size_t i = 1; i < processes_.size(); ++i) {
      if (is_chosen(snapshot.programs[i])) Channel::notify(processes_[i]->id);
    }
  }

  void notify_waiters() const noexcept {
    notify([](const policy::ProgramState& other) { return other.phase == policy::Phase::waiting; });
  }

  policy::Snapshot snapshot;

 private:
  static std::span<const DeviceStatus> devices_of(const Status& status) {
    return {status.devices.begin(), std::ranges::find(status.devices, Uuid{}, &DeviceStatus::uuid)};
  }

  std::size_t number_of(const Uuid& uuid) {
    const auto number = static_cast<std::size_t>(std::ranges::find(uuids_, uuid) - uuids_.begin());
    if (number == uuids_.size()) {
      uuids_.push_back(uuid);
      snapshot.free.push_back(0);
    }
    return number;
  }

  void add(const Status& status, const std::string& id) {
    policy::ProgramState& state = snapshot.programs.emplace_back(state_of(status, id));
    const bool is_own = snapshot.programs.size() == 1;
    for (const DeviceStatus& device : devices_of(status)) {
      const std::size_t gpu = number_of(device.uuid);
      const policy::Usage& usage = state.gpus.emplace_back(
          policy::Usage{gpu, could_give(status, device), device.wanted, device.paused});
      if (usage.wanted != 0 && !state.is_stopped && !is_own) snapshot.free[gpu] = device.seen_free;
    }
  }

  std::shared_ptr<const Listing> listing_ = ListingCache::current();
  std::vector<const Process*> processes_;
  std::vector<Uuid> uuids_;
};

}  // namespace vmm::run
