#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>

#include "shim/cuda_room.hpp"
#include "shim/model/objects.hpp"

namespace vmm::run {

/// Moves a process's memory and contexts off its GPUs and back, and keeps its state true. All but
/// `publish` is for one thread at a time, while the gate refuses the calls that would notice.
class SleepSteps {
 public:
  SleepSteps(std::deque<Device>& devices, Objects& objects, Status& status) noexcept
      : devices_(devices), objects_(objects), status_(status) {}

  [[nodiscard]] State state() const noexcept { return status_.state; }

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

  /// Does what the first release would begin with. The devices must be idle. False if there is no
  /// arena yet.
  bool load_kernels() {
    if (status_.state != State::awake) return false;
    for (Device& each : devices_) each.configure();
    return std::ranges::any_of(devices_, &Device::arena);
  }

  /// The devices must be idle. `only` is null for all. Returns the bytes given back.
  /// If it fails once memory has gone, the program is asleep, and its next call puts all back.
  std::size_t release(Device* only, std::size_t bytes) {
    if (status_.state == State::deep) return 0;
    const AtEnd published{[&] { publish(); }};
    objects_.settle();
    status_.state = State::asleep;
    std::size_t released = 0;
    try {
      for (Device& each : devices_) {
        if (only != nullptr && only != &each) continue;
        objects_.take_mappings_away(each);
        released += each.release(bytes);
      }
    } catch (const Failure&) {
      stay_awake_if_whole();
      throw;
    }
    return released;
  }

  /// Throws `Shortage` if a device lacks the room, or if that is for a process ahead in the line.
  void resume_in_turn(const RoomWait& wait) {
    status_.state = State::waking;
    try {
      for (const Device& each : devices_) {
        const std::size_t bytes = each.statistics().paused_bytes;
        if (!wait.is_turn(each, bytes)) throw Shortage{each.ordinal(), bytes};
        each.resume();
      }
      objects_.put_mappings_back();
    } catch (...) {
      publish();
      status_.state = State::asleep;
      throw;
    }
    publish();
    status_.state = State::awake;
  }

  /// After all memory has been released.
  void give_back_contexts() {
    if (objects_.has_imported()) {
      throw Failure{CUDA_ERROR_NOT_SUPPORTED,
                    "it sleeps, but keeps its context: it has imported memory, and the driver "
                    "cannot restore such a process"};
    }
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

  /// A restore that runs out of memory is lost for good. So this stays in the line until it is
  /// done, and programs that wake meanwhile leave it the room.
  void restore_contexts_in_turn(const RoomWait& wait) {
    if (status_.state != State::deep) return;
    for (const Device& each : devices_) {
      const std::size_t bytes = each.bytes_to_restore();
      if (bytes != 0 && !wait.is_turn(each, bytes)) throw Shortage{each.ordinal(), bytes};
    }
    std::deque<RoomClaim> claims;
    for (const Device& each : devices_) {
      if (const std::size_t bytes = each.bytes_to_restore()) claims.emplace_back(each, bytes);
    }
    restore_contexts();
  }

  /// It takes what other programs give at once, and does not wait for a busy one.
  void restore_contexts_by(Time deadline, RoomWait& wait) {
    const auto is_in_time = [&] { return now() < deadline; };
    while (true) {
      try {
        return restore_contexts();
      } catch (const Shortage& shortage) {
        const Device& device = devices_.at(static_cast<std::size_t>(shortage.device));
        if (!is_in_time() || !wait.ask_once(device, shortage.bytes, is_in_time)) throw;
      }
    }
  }

 private:
  void restore_contexts() {
    if (status_.state != State::deep) return;
    const vmm_status result = LIBVMM(vmm_deep_sleep_end)();
    if (result == VMM_OUT_OF_MEMORY) {
      const Device* lacking = find_device_without_room_to_restore();
      if (lacking != nullptr) throw Shortage{lacking->ordinal(), lacking->bytes_to_restore()};
    }
    check(result);
    set_contexts_away(false);
    status_.state = State::asleep;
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
};

}  // namespace vmm::run
