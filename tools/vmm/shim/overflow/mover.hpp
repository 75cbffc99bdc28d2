#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/event_log.hpp"
#include "shim/cuda_sleeper.hpp"
#include "shim/overflow/exchange_plan.hpp"
#include "shim/overflow/host_room.hpp"
#include "shim/overflow/placement.hpp"
#include "shim/overflow/write_detection.hpp"

namespace vmm::run {

/// Moves chunks between a device and its overflow. As in a sleep, the gate is closed meanwhile, the
/// devices are idle, and there is no capture. It is thread-safe.
class Mover {
 public:
  Mover(Gate& gate, Sleeper& sleeper, Objects& objects, Status& status) noexcept
      : gate_(gate), sleeper_(sleeper), objects_(objects), status_(status) {}

  /// Brings back chunks that are in use, for a short time. It does not disturb the program unless
  /// there is something to move, and can throw `HeldUp`.
  void improve(Device& device) {
    const auto has_work = [&](const std::vector<MovableChunk*>& chunks) {
      return !chunks.empty() && ExchangePlan{chunks, vacancies_of(device)}.to_improve();
    };
    {
      const Gate::Pass pass{gate_, Need::context};
      if (!pass || !objects_.movable_chunks().with_all_of(device, has_work)) return;
    }
    std::optional<Time> end;
    move(device, "use", now() + forever, [&](const ExchangePlan& plan) {
      if (!end) end = now() + longest_stop;
      return now() <= *end ? plan.to_improve() : std::nullopt;
    });
  }

  /// Taken before a call is tried, it tells whether another try may end differently.
  struct Counts {
    std::uint64_t bytes_moved;
    std::uint64_t sleeps_begun;  ///< Nothing moves in a sleep, and the call's next try ends that.

    bool operator==(const Counts&) const = default;
  };

  [[nodiscard]] Counts counts() const noexcept {
    return {status_.bytes_moved, sleeper_.sleeps_begun()};
  }

  /// For a call that has found no room for `bytes`, even in its turn. True if it should try again.
  bool make_room(Device& device, std::size_t bytes, Counts before) {
    const auto can_help = [&] {
      const std::size_t lacking = excess(bytes, room_on(device, 0)) + device.limit().overdrawn();
      return lacking != 0 && lacking <= device.overflow().left();
    };
    if (device.overflow().bytes() == 0) return false;
    if (!can_help()) return status_.bytes_moved != before.bytes_moved;  // For another thread.
    move_for_call(device, "room", [&](const ExchangePlan& plan) {
      return can_help() ? plan.to_make_room() : std::nullopt;
    });
    return counts() != before;
  }

  /// For a call that shares the memory of these ranges. True if it should try again.
  bool bring_back(Device& device, const std::vector<Range>& ranges, Counts before) {
    move_for_call(device, "sharing",
                  [&](const ExchangePlan& plan) { return plan.to_bring_back(ranges); });
    if (counts() != before) return true;
    warn("offloaded memory cannot be shared, since it cannot be moved to device " +
         std::to_string(device.ordinal()));
    return false;
  }

 private:
  using NextExchange = std::function<std::optional<Exchange>(const ExchangePlan&)>;

  /// How long the program is stopped at a time, for moves that it has not asked for.
  static constexpr Duration longest_stop = std::chrono::milliseconds{100};
  /// How long a call waits for the device to become idle. Its work may be waiting for that call.
  static constexpr Duration patience = std::chrono::seconds{30};

  static Vacancies vacancies_of(const Device& device) {
    return {.on_device = std::min(room_on(device, headroom_of(device)), device.free_bytes()),
            .in_overflow = device.overflow().left(),
            .missing_headroom = excess(headroom_of(device), attainable_on(device)),
            .beyond_limit = device.limit().overdrawn()};
  }

  /// It does nothing if the program cannot be drained in time.
  void move_for_call(Device& device, const char* reason, const NextExchange& next) try {
    if (Gate::is_this_thread_inside() || Sleeper::is_at_work_on_this_thread()) return;
    const DeferredSignals signals;
    const Time give_up_at = now() + std::min(patience, settings().reply_timeout);
    // A capture may be this thread's own, which would never end.
    while (now() <= give_up_at && !objects_.has_capture()) {
      try {
        return run_on_own_thread(signals, [&] { move(device, reason, give_up_at, next); });
      } catch (const HeldUp&) {
        signals.allow([] { std::this_thread::sleep_for(std::chrono::milliseconds{2}); });
      }
    }
  } catch (const ForkedInHandler&) {
    throw Failure{CUDA_ERROR_NOT_INITIALIZED, "a forked child cannot use the driver"};
  }

  /// Makes exchanges for as long as `next` gives one.
  void move(Device& device, const char* reason, Time give_up_at, const NextExchange& next) {
    std::size_t to_host = 0;
    std::size_t to_device = 0;
    Time start{};
    const AtEnd report{[&] {
      if (to_host + to_device == 0) return;
      log_event("move", {{"gpu", device.status().uuid.view()},
                         {"reason", reason},
                         {"to_device_bytes", to_device},
                         {"to_host_bytes", to_host},
                         {"seconds", now() - start}});
    }};
    const auto make_exchanges = [&](const std::vector<MovableChunk*>& chunks) {
      while (const auto exchange = next(ExchangePlan{chunks, vacancies_of(device)})) {
        if (finds_new_writes(exchange->to_host)) continue;
        for (MovableChunk* chunk : exchange->to_host) to_host += offload(*chunk);
        if (exchange->to_device != nullptr) to_device += bring_back(*exchange->to_device);
      }
    };
    sleeper_.while_remapping({[] { return true; }, give_up_at}, [&] {
      start = now();
      objects_.move_chunks(device, make_exchanges);
    });
  }

  /// Nobody watches the chunks on a device, so one is read when it is about to go.
  static bool finds_new_writes(const std::vector<MovableChunk*>& chunks) {
    return std::ranges::any_of(chunks, [](MovableChunk* chunk) {
      return !chunk->is_written && (chunk->is_written = holds_data(*chunk));
    });
  }

  // These two return the chunk's size.

  std::size_t offload(MovableChunk& chunk) const {
    move_in_arena(LIBVMM(vmm_offload_ranges), chunk);
    chunk.is_offloaded = true;
    status_.bytes_moved += chunk.range.size;  // Before `make_room` can see the room in the limit.
    chunk.charge->move_to_host(chunk.range.size);
    return chunk.range.size;
  }

  std::size_t bring_back(MovableChunk& chunk) const {
    chunk.charge->move_to_device(chunk.range.size,
                                 [&] { move_in_arena(LIBVMM(vmm_resume_ranges), chunk); });
    chunk.is_offloaded = false;
    status_.bytes_moved += chunk.range.size;
    return chunk.range.size;
  }

  void move_in_arena(decltype(&vmm_offload_ranges) move_ranges, const MovableChunk& chunk) const {
    // Any mapping but the arena's would go on showing the old memory.
    if (chunk.mapper != nullptr) chunk.mapper->take_mappings_away(objects_.device_count());
    const vmm_range range{pointer_to(chunk.range.start), chunk.range.size};
    const Device& device = chunk.charge->device();
    check(with_host_room(device, [&] { return move_ranges(device.arena(), &range, 1, nullptr); }));
  }

  Gate& gate_;
  Sleeper& sleeper_;
  Objects& objects_;
  Status& status_;
};

}  // namespace vmm::run
