#pragma once

// How programs that do not fit together take turns. A process that lacks room says so in its
// status, and asks the others for the shortfall. Each of them decides for itself whether to give.

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "common/channel.hpp"
#include "shim/cuda_device.hpp"
#include "vmm/eviction_rank.hpp"

namespace vmm::run {

/// The lower of two comes first among those who wait.
inline std::pair<std::int64_t, Time> place_in_line(int priority, Time waiting_since) {
  return {-std::int64_t{priority}, waiting_since};
}

/// The other processes that see a device.
class Neighbours {
 public:
  Neighbours(const Device& device, const std::string& own_id) : uuid_(device.status().uuid) {
    for (Process& process : list_processes()) {
      const DeviceStatus* const there = process.status->find(uuid_);
      if (process.id == own_id || there == nullptr) continue;
      // All programs have the same tag options, so a byte costs the same in each.
      const EvictionRank rank{.is_last_resort = there->is_waiting(),
                              .priority = process.status->priority,
                              .last_use = process.status->last_use.load()};
      processes_.emplace(rank, std::move(process));
    }
  }

  /// What they could give, once they are idle.
  [[nodiscard]] std::size_t pausable_bytes(const std::set<std::string>& left_out_ids = {}) const {
    std::size_t bytes = 0;
    for (const auto& [rank, process] : processes_) {
      if (left_out_ids.contains(process.id)) continue;
      const DeviceStatus& device = *process.status->find(uuid_);
      // One that is allocating or waking has memory before its counters say so.
      const bool may_be_taking = process.status->state <= State::waking;
      bytes += std::max(device.pausable.load(),
                        may_be_taking ? excess(device.charged, device.unpausable) : 0);
    }
    return bytes;
  }

  /// What those want who are ahead of that place in the line.
  [[nodiscard]] std::size_t wanted_ahead_of(std::pair<std::int64_t, Time> place) const {
    std::size_t bytes = 0;
    for (const auto& [rank, process] : processes_) {
      const DeviceStatus& device = *process.status->find(uuid_);
      const bool is_ahead = place_in_line(process.status->priority, device.waiting_since) < place;
      if (device.is_waiting() && is_ahead) bytes += device.wanted;
    }
    return bytes;
  }

  /// Asks them in the order of their ranks. Returns what they gave.
  template <class GoesOn, class OnFailure>
  [[nodiscard]] std::size_t ask_for(Request request, GoesOn goes_on, OnFailure on_failure) const {
    const std::size_t wanted = request.bytes;
    std::size_t given = 0;
    for (const auto& [rank, process] : processes_) {
      if (given >= wanted || process.status->find(uuid_)->pausable == 0) continue;
      request.bytes = wanted - given;
      const Reply reply = ask(process, request, goes_on).value_or(Reply{});
      if (!reply.error.view().empty()) on_failure(process, reply.error.view());
      given += reply.released_bytes;
    }
    return given;
  }

 private:
  Uuid uuid_;
  std::multimap<EvictionRank, Process> processes_;
};

/// Puts this process at the front of the line for as long as it lives, so that no other wakes into
/// memory that it is about to take. It then leaves the line as it found it.
class RoomClaim {
 public:
  RoomClaim(const Device& device, std::size_t bytes) : status_(device.status()) {
    status_.wanted = bytes;
    status_.waiting_since = Time{};
    status_.waiting_until = now() + std::chrono::minutes{2};
  }
  RoomClaim(const RoomClaim&) = delete;
  RoomClaim& operator=(const RoomClaim&) = delete;
  ~RoomClaim() {
    status_.waiting_until = until_;
    status_.waiting_since = since_;
  }

 private:
  DeviceStatus& status_;
  const Time since_ = status_.waiting_since;
  const Time until_ = status_.waiting_until;
};

/// One call's wait for room, on any devices, from its first failure until it is made or given up.
class RoomWait {
 public:
  explicit RoomWait(std::string own_id) : own_id_(std::move(own_id)) {}
  RoomWait(const RoomWait&) = delete;
  RoomWait& operator=(const RoomWait&) = delete;
  ~RoomWait() { leave_line(); }

  [[nodiscard]] bool has_waited() const noexcept { return device_ != nullptr; }
  [[nodiscard]] bool has_timed_out() const noexcept { return now() > since_ + settings().timeout; }

  /// Whether `bytes` can be taken without taking what was freed for somebody ahead in the line.
  [[nodiscard]] bool is_turn(const Device& device, std::size_t bytes) const {
    const std::size_t ahead = Neighbours{device, own_id_}.wanted_ahead_of(place());
    return ahead == 0 || bytes == 0 || has_timed_out() || device.free_bytes() >= ahead + bytes;
  }

  /// Whether other programs have enough that waiting for them can help.
  [[nodiscard]] bool can_help(const Device& device, std::size_t bytes) const {
    const Neighbours neighbours{device, own_id_};
    const std::size_t pausable = neighbours.pausable_bytes(failed_ids_);
    // Without any, a failure has another cause, such as the driver's own tables.
    return pausable != 0 && bytes <= pausable + device.free_bytes();
  }

  /// Asks once for what is lacking, and waits a little if that was not given.
  void ask_once(const Device& device, std::size_t bytes) {
    if (device_ != &device) leave_line();
    device_ = &device;
    stay_in_line(bytes);
    // Two threads that lack the same bytes must not both get them.
    static auto* const asking = new std::mutex;
    const std::unique_lock lock{*asking, std::try_to_lock};
    const Neighbours neighbours{device, own_id_};
    const std::size_t needed = neighbours.wanted_ahead_of(place()) + bytes + headroom_;
    const Request request{.command = Command::give_room,
                          .priority = settings().priority,
                          .waiting_since = since_,
                          .bytes = excess(needed, device.free_bytes()),
                          .device = device.status().uuid};
    const auto goes_on = [&] {
      stay_in_line(bytes);
      return !has_timed_out();
    };
    const auto on_failure = [&](const Process& process, std::string_view reason) {
      if (!failed_ids_.insert(process.id).second) return;
      warn(std::string{process.status->name.view()} + " cannot give room: " + std::string{reason});
    };
    // The room seems to be there and the call has failed all the same, so it needs more.
    if (request.bytes == 0) headroom_ = std::min(2 * headroom_, most_headroom);
    if (!lock || neighbours.ask_for(request, goes_on, on_failure) == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
    }
  }

 private:
  static constexpr std::size_t most_headroom = std::size_t{2} << 30U;

  [[nodiscard]] std::pair<std::int64_t, Time> place() const {
    return place_in_line(settings().priority, since_);
  }

  void stay_in_line(std::size_t bytes) const {
    DeviceStatus& status = device_->status();
    status.wanted = bytes;
    if (!status.is_waiting() || since_ < status.waiting_since.load()) status.waiting_since = since_;
    status.waiting_until = now() + std::chrono::seconds{1};
  }

  void leave_line() const noexcept {
    if (device_ != nullptr) device_->status().waiting_until = Time{};
  }

  const std::string own_id_;
  const Time since_ = now() + Time{::getpid() % 100'000};  // So that no two are equal.
  const Device* device_ = nullptr;
  /// For the driver's own tables, and for kernels that it loads at their first launch.
  std::size_t headroom_ = std::size_t{32} << 20U;
  std::set<std::string> failed_ids_;  ///< Of the processes that have failed to give room.
};

}  // namespace vmm::run
