#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <numeric>
#include <optional>
#include <string>

#include "common/event_log.hpp"
#include "shim/gate.hpp"
#include "shim/model/objects.hpp"
#include "shim/turns/survey.hpp"

namespace vmm::run {

/// Moves a process's memory and contexts off its GPUs and back, and keeps its state true. All but
/// `publish` is for one thread at a time, while the gate refuses the calls that would notice.
class SleepSteps {
 public:
  SleepSteps(std::deque<Device>& devices, Objects& objects, Status& status) noexcept
      : devices_(devices), objects_(objects), status_(status) {}

  [[nodiscard]] State state() const noexcept { return status_.state; }
  /// Any thread can ask. It grows before the state changes, and `Status::sleeps` only at the end.
  [[nodiscard]] std::uint64_t sleeps_begun() const noexcept { return sleeps_begun_; }

  /// Updates the counters that other processes see.
  void publish() {
    std::size_t host = 0;
    std::size_t disk = 0;
    for (const Device& each : devices_) {
      const struct vmm_stats statistics = each.publish();
      host += statistics.backup_bytes;
      disk += statistics.disk_bytes;
    }
    status_.host_bytes = host;
    status_.disk_bytes = disk;
  }

  /// Does what a release begins with, which loads kernels the first time. The devices must be idle.
  /// With no `backups` it keeps their form. False if there is no arena yet.
  bool configure(std::optional<Device::Backups> backups) {
    if (status_.state != State::awake) return false;
    for (Device& each : devices_) {
      each.configure(backups.value_or(each.backups().value_or(Device::Backups::packed)));
    }
    return std::ranges::any_of(devices_, &Device::arena);
  }

  /// The devices must be idle. With `after_piece` it gives back a piece at a time, for as long as
  /// that is true. Returns the bytes given back. If it fails once memory has gone, the program is
  /// asleep, and its next call puts all back.
  std::size_t release(Demand bytes, const std::function<bool()>& after_piece = {}) {
    if (status_.state == State::deep) return 0;
    const AtEnd published{[&] { publish(); }};
    objects_.settle();
    if (status_.state == State::awake) ++sleeps_begun_;
    const bool was_awake = status_.state.exchange(State::asleep) == State::awake;
    std::size_t released = 0;
    const AtEnd count{[&] { status_.bytes_given += released; }};
    try {
      for (Device& each : devices_) {
        const std::size_t wanted = bytes.at(static_cast<std::size_t>(each.ordinal()));
        if (wanted != 0 && !release_on(each, wanted, after_piece, released)) break;
      }
    } catch (const Failure&) {
      stay_awake_if_whole();
      throw;
    }
    if (was_awake) ++status_.sleeps;
    return released;
  }

  /// What must be free for a call with that need to be made.
  [[nodiscard]] Demand bytes_to_wake(Need need) const {
    Demand bytes;
    for (const Device& each : devices_) {
      const bool needs_context = need != Need::nothing && status_.state == State::deep;
      bytes.push_back((needs_context ? each.bytes_to_restore() : 0) +
                      (need == Need::memory ? each.statistics().paused_bytes : 0));
    }
    return bytes;
  }

  /// Throws `Shortage` if a device lacks the room.
  void resume(const WaitForPiece& wait_for_piece) {
    const Time start = now();
    const Demand paused = bytes_to_wake(Need::memory);
    status_.state = State::waking;
    try {
      // A load needs some room of its own before it can begin.
      if (wait_for_piece) wait_for_piece();
      for (const Device& each : devices_) each.resume(wait_for_piece);
      while (wait_for_piece && wait_for_piece()) continue;
      objects_.put_mappings_back();
    } catch (...) {
      publish();
      status_.state = State::asleep;
      throw;
    }
    publish();
    status_.state = State::awake;
    const std::uint64_t bytes = std::reduce(paused.begin(), paused.end());
    status_.bytes_restored += bytes;
    log_event("wake", {{"bytes", bytes}, {"seconds", now() - start}});
  }

  /// Runs `move`, which takes mappings away, and then puts those back. The devices must be idle. If
  /// a mapping finds no room the program is asleep, and its next call puts all back.
  void remap(const std::function<void()>& move) {
    const AtEnd published{[&] { publish(); }};
    objects_.settle();
    std::exception_ptr error;
    try {
      move();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    try {
      // A move that cannot be undone leaves its tag paused.
      if (error) std::ranges::for_each(devices_, [](const Device& each) { each.resume(); });
      objects_.put_mappings_back();
    } catch (...) {
      status_.state = State::asleep;
      throw;
    }
    if (error) std::rethrow_exception(error);
  }

  /// After all memory has been released.
  void give_back_contexts() {
    if (const char* obstacle = objects_.obstacle_to_restore()) {
      throw Failure{CUDA_ERROR_NOT_SUPPORTED,
                    std::string{"it sleeps, but keeps its context: it has "} + obstacle +
                        ", and the driver cannot restore such a process"};
    }
    // Host memory that is kept for a later offload would rule it out too.
    for (const Device& device : devices_) device.drop_cached_host_memory();
    set_contexts_away(true);
    try {
      check(LIBVMM(vmm_deep_sleep_begin)());
    } catch (const Failure& failure) {
      // It may have failed after the checkpoint, and have found no room to undo that.
      if (LIBVMM(vmm_deep_sleep_is_asleep)()) {
        status_.state = State::deep;
        return;
      }
      set_contexts_away(false);
      throw Failure{failure.code,
                    std::string{"it sleeps, but keeps its context: "} + failure.what()};
    }
    status_.state = State::deep;
  }

  /// A restore that runs out of memory is lost for good, so it waits for all of the room first.
  void restore_contexts(const WaitForPiece& wait_for_piece) {
    if (status_.state != State::deep) return;
    while (wait_for_piece && wait_for_piece()) continue;
    const vmm_status result = LIBVMM(vmm_deep_sleep_end)();
    if (result == VMM_OUT_OF_MEMORY) {
      const Device* lacking = find_device_without_room_to_restore();
      if (lacking != nullptr) throw Shortage{lacking->ordinal(), lacking->bytes_to_restore()};
    }
    check(result);
    set_contexts_away(false);
    status_.state = State::asleep;
  }

 private:
  /// Adds to `released`. False if `after_piece` was.
  bool release_on(Device& device, std::size_t bytes, const std::function<bool()>& after_piece,
                  std::size_t& released) {
    std::size_t resident = device.statistics().resident_bytes;
    const std::size_t to_keep = excess(resident, bytes);
    objects_.take_mappings_away(device);
    if (!after_piece) {
      device.release(unlimited);
      released += excess(resident, device.statistics().resident_bytes);
      return true;
    }
    do {
      const std::size_t left = excess(device.statistics().resident_bytes, to_keep);
      device.release(std::min(left, device.piece_size_for(bytes)));
      const std::size_t before = std::exchange(resident, device.publish().resident_bytes);
      released += excess(before, resident);
      if (!after_piece()) return false;
      if (resident == before) break;
    } while (resident > to_keep);
    return true;
  }

  void stay_awake_if_whole() {
    const auto is_whole = [](const Device& each) { return each.statistics().paused_bytes == 0; };
    if (!std::ranges::all_of(devices_, is_whole)) return;
    for (const Device& each : devices_) each.resume();
    objects_.put_mappings_back();
    status_.state = State::awake;
  }

  /// The one that lacks most, or has least to spare if room has just been made.
  [[nodiscard]] const Device* find_device_without_room_to_restore() const {
    const Device* worst = nullptr;
    std::int64_t least_spare = 0;
    for (const Device& each : devices_) {
      const auto needed = static_cast<std::int64_t>(each.bytes_to_restore());
      if (needed == 0) continue;
      const std::int64_t spare = static_cast<std::int64_t>(each.free_bytes()) - needed;
      if (worst != nullptr && spare >= least_spare) continue;
      worst = &each;
      least_spare = spare;
    }
    return worst;
  }

  void set_contexts_away(bool are_away) {
    for (Device& each : devices_) each.set_context_away(are_away);
  }

  std::deque<Device>& devices_;
  Objects& objects_;
  Status& status_;
  std::atomic<std::uint64_t> sleeps_begun_ = 0;
};

}  // namespace vmm::run
