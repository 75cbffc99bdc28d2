#pragma once

// How programs that do not fit together take turns. A process that lacks room says so in its
// status, and asks the others for the shortfall. Each of them decides for itself whether to give.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/channel.hpp"
#include "common/listing_cache.hpp"
#include "shim/cuda_device.hpp"
#include "vmm/eviction_rank.hpp"

namespace vmm::run {

/// A wait that is held up for this long says why.
inline constexpr Duration silent_wait = std::chrono::seconds{5};

/// The lower of two comes first among those who wait.
inline std::pair<std::int64_t, Time> place_in_line(int priority, Time waiting_since) {
  return {-std::int64_t{priority}, waiting_since};
}

/// The other processes that see a device.
class Neighbours {
 public:
  Neighbours(const Device& device, const std::string& own_id) {
    all_.reserve(listing_->processes.size());
    for (const Process& process : listing_->processes) {
      const DeviceStatus* const there = process.status->find(device.status().uuid);
      if (process.id != own_id && there != nullptr) all_.push_back({&process, there});
    }
  }

  [[nodiscard]] std::set<std::string> ids() const {
    std::set<std::string> ids;
    for (const Neighbour& each : all_) ids.insert(each.process->id);
    return ids;
  }

  /// What they could give, once they are idle.
  [[nodiscard]] std::size_t pausable_bytes(const std::set<std::string>& left_out_ids = {}) const {
    std::size_t bytes = 0;
    for (const auto& [process, device] : all_) {
      if (left_out_ids.contains(process->id)) continue;
      // One that is allocating or waking has memory before its counters say so.
      const bool may_be_taking = process->status->state <= State::waking;
      bytes += std::max(device->pausable.load(),
                        may_be_taking ? excess(device->charged, device->unpausable) : 0);
    }
    return bytes;
  }

  /// What those want who are ahead of that place in the line.
  [[nodiscard]] std::size_t wanted_ahead_of(std::pair<std::int64_t, Time> place) const {
    std::size_t bytes = 0;
    for (const auto& [process, device] : all_) {
      const bool is_ahead = place_in_line(process->status->priority, device->waiting_since) < place;
      if (device->is_waiting() && is_ahead) bytes += device->wanted;
    }
    return bytes;
  }

  /// Asks them in the order of their ranks. Returns what they gave.
  template <class GoesOn, class OnReply>
  [[nodiscard]] std::size_t ask_for(Request request, GoesOn goes_on, OnReply on_reply) const {
    std::multimap<EvictionRank, Neighbour> ranked;
    for (const Neighbour& each : all_) {
      // All programs have the same tag options, so a byte costs the same in each.
      const EvictionRank rank{.is_last_resort = each.device->is_waiting(),
                              .priority = each.process->status->priority,
                              .last_use = each.process->status->last_use.load()};
      ranked.emplace(rank, each);
    }
    const std::size_t wanted = request.bytes;
    std::size_t given = 0;
    for (const auto& [rank, each] : ranked) {
      if (given >= wanted || each.device->pausable == 0) continue;
      request.bytes = wanted - given;
      const Reply reply = ask(*each.process, request, goes_on).value_or(Reply{});
      on_reply(*each.process, reply);
      given += reply.released_bytes;
      if (!goes_on()) break;
    }
    return given;
  }

 private:
  struct Neighbour {
    const Process* process;
    const DeviceStatus* device;
  };

  std::shared_ptr<const Listing> listing_ = ListingCache::current();
  std::vector<Neighbour> all_;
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
  [[nodiscard]] bool has_timed_out() const noexcept { return waited() > settings().timeout; }

  /// Whether `bytes` can be taken without taking what was freed for somebody ahead in the line.
  [[nodiscard]] bool is_turn(const Device& device, std::size_t bytes) const {
    const std::size_t ahead = Neighbours{device, own_id_}.wanted_ahead_of(place());
    return ahead == 0 || bytes == 0 || has_timed_out() || device.free_bytes() >= ahead + bytes;
  }

  /// Whether other programs have enough that waiting for them can help.
  [[nodiscard]] bool can_help(const Device& device, std::size_t bytes) {
    const Neighbours neighbours{device, own_id_};
    const std::set<std::string> earlier_ids = std::exchange(neighbour_ids_, neighbours.ids());
    if (!std::ranges::includes(neighbour_ids_, earlier_ids)) freed_by_ = now() + time_to_free;
    if (now() < freed_by_) return true;
    const std::size_t pausable = neighbours.pausable_bytes(failed_ids_);
    // Without any, a failure has another cause, such as the driver's own tables.
    return pausable != 0 && bytes <= pausable + device.free_bytes();
  }

  /// Asks once for what is lacking, and is false if nothing was given. While it waits for an answer
  /// it calls `is_wanted` every 20 ms, with no lock held that a call of the driver needs.
  bool ask_once(const Device& device, std::size_t bytes, const std::function<bool()>& is_wanted) {
    if (device_ != &device) leave_line();
    device_ = &device;
    stay_in_line(bytes);
    // Two threads that lack the same bytes must not both get them.
    static auto* const asking = new std::recursive_mutex;
    const std::unique_lock lock{*asking, std::try_to_lock};
    const Neighbours neighbours{device, own_id_};
    const std::size_t needed = neighbours.wanted_ahead_of(place()) + bytes + headroom_;
    const Request request{.command = Command::give_room,
                          .priority = settings().priority,
                          .waiting_since = since_,
                          .answer_by = now() + settings().timeout - waited() - time_to_answer,
                          .bytes = excess(needed, device.free_bytes()),
                          .device = device.status().uuid};
    const auto goes_on = [&] {
      stay_in_line(bytes);
      return is_wanted() && !has_timed_out();
    };
    const auto on_reply = [&](const Process& process, const Reply& reply) { note(process, reply); };
    // The room seems to be there and the call has failed all the same, so it needs more.
    if (request.bytes == 0) headroom_ = std::min(2 * headroom_, most_headroom);
    const bool was_given = lock && neighbours.ask_for(request, goes_on, on_reply) != 0;
    if (waited() > silent_wait) report_delays();
    return was_given;
  }

  /// Names those who were willing to give room but were held up, each once.
  void report_delays() {
    for (const auto& [id, message] : delays_) {
      if (reported_ids_.insert(id).second) warn(message);
    }
  }

 private:
  static constexpr std::size_t most_headroom = std::size_t{2} << 30U;
  static constexpr Duration time_to_answer = std::chrono::milliseconds{100};
  /// A process that ends can leave the registry before the driver has taken back its memory.
  static constexpr Duration time_to_free = std::chrono::seconds{3};

  void note(const Process& process, const Reply& reply) {
    if (reply.released_bytes != 0) delays_.erase(process.id);
    const std::string reason{reply.error.view()};
    if (reason.empty()) return;
    const std::string start = std::string{process.status->name.view()} + " cannot give room";
    if (reply.is_temporary) {
      delays_[process.id] = start + " yet: " + reason;
    } else if (failed_ids_.insert(process.id).second) {
      warn(start + ": " + reason);
    }
  }

  /// A wait looks at it many times a second. So a longer gap, as when the process was stopped, is
  /// no time in which it could have got room.
  [[nodiscard]] Duration waited() const noexcept {
    const Time time = now();
    waited_ += std::min<Duration>(time - std::exchange(looked_at_, time), std::chrono::seconds{1});
    return waited_;
  }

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
  std::set<std::string> failed_ids_;           ///< Of the processes that have failed to give room.
  std::map<std::string, std::string> delays_;  ///< What to say of those that were held up, by id.
  std::set<std::string> reported_ids_;
  std::set<std::string> neighbour_ids_;
  Time freed_by_{};  ///< When the memory of the neighbours that have ended should be free.
  mutable Time looked_at_ = now();
  mutable Duration waited_{};
};

}  // namespace vmm::run
