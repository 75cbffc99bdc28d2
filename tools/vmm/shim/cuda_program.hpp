#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "shim/cuda_room.hpp"
#include "shim/gate.hpp"
#include "shim/model/objects.hpp"

namespace vmm::run {

/// This process's use of its GPUs, and the changes between awake and asleep. It is thread-safe.
class Program {
  std::deque<Device> devices_;  // It comes before `objects`.

 public:
  /// What a context takes, with its first kernels. The driver does not say.
  static constexpr std::size_t context_bytes = std::size_t{768} << 20U;

  /// The driver must have been initialised.
  Program() {
    Status& own = status();
    own.pid = pid_;
    own.priority = settings().priority;
    own.name = Name{settings().name};
    own.group = Token{settings().group};
    int count = 0;
    check(REAL(cuDeviceGetCount)(&count), "cuDeviceGetCount");
    if (count > max_devices) throw std::runtime_error{"there are more than 32 devices"};
    for (int i = 0; i < count; ++i) devices_.emplace_back(i, own.devices.at(devices_.size()));
  }

  [[nodiscard]] Status& status() const noexcept { return registration.status(); }

  Device& device(int ordinal) {
    const auto index = static_cast<std::size_t>(ordinal);
    if (index >= devices_.size())
      throw Failure{CUDA_ERROR_INVALID_DEVICE, "there is no such device"};
    return devices_[index];
  }

  [[nodiscard]] bool has_arena() const { return std::ranges::any_of(devices_, &Device::arena); }

  /// Null if this process does not see it.
  Device* find_device(const Uuid& uuid) {
    const auto has_uuid = [&](const Device& each) { return each.status().uuid == uuid; };
    const auto found = std::ranges::find_if(devices_, has_uuid);
    return found != devices_.end() ? &*found : nullptr;
  }

  /// Makes a call once what it needs is there. If it throws `Shortage`, it is made again when
  /// other programs have given room. It waits outside the gate, so that it can be put to sleep too.
  template <class Call>
  void run(Need need, Call call) {
    try {
      if (const Gate::Pass pass{gate, need}) return call();
    } catch (const Shortage&) {
      return run_slowly(need, call);
    }
    // The CUDA runtime inside libvmm makes a few calls through the shim's exports.
    if (thread_at_closed_gate_ == std::this_thread::get_id()) return call();
    run_slowly(need, call);
  }

  /// `is_wanted` is asked while the program is busy, and last of all once nothing can use it.
  /// `device` is null for all. Returns the bytes given back, or nothing if it was no longer wanted.
  std::optional<std::size_t> sleep(Device* device, std::size_t bytes,
                                   const std::function<bool()>& is_wanted) {
    std::optional<std::size_t> released;
    with_gate_closed(Need::progress, is_wanted, [&] { released = release(device, bytes); });
    return released;
  }

  /// Sleeps, and gives back the contexts too. False if it was no longer wanted.
  bool sleep_deeply(const std::function<bool()>& is_wanted) {
    return with_gate_closed(Need::nothing, is_wanted, [&] {
      release(nullptr, unlimited);
      if (status().state != State::deep) give_back_contexts();
    });
  }

  /// Nothing sleeps after this, and the contexts are there for the libraries that unload.
  void begin_exit() noexcept try {
    const std::lock_guard lock{changing_};
    is_exiting_ = true;
    restore_contexts();
  } catch (const Failure& failure) {
    warn(failure.what());
  }

  /// Has `begin_exit` run before all the exit handlers that are registered so far. It does not run
  /// in a forked child, which has no contexts to restore.
  void register_exit_handler() noexcept {
    ::on_exit(
        [](int /*status*/, void* self) {
          auto& program = *static_cast<Program*>(self);
          if (program.pid_ == ::getpid()) program.begin_exit();
        },
        this);
  }

  [[nodiscard]] bool is_exiting() const noexcept { return is_exiting_; }

  /// Call it inside the gate, before a context is destroyed or reset.
  void before_context_ends(CUcontext /*context*/) {}

  void publish() {
    std::size_t host = 0;
    std::size_t disk = 0;
    for (const Device& each : devices_) {
      const vmm_statistics statistics = each.publish();
      host += statistics.backup_bytes;
      disk += statistics.disk_bytes;
    }
    status().host_bytes = host;
    status().disk_bytes = disk;
    status().last_use = gate.last_use();
  }

  /// When it started, woke, or last got room from others.
  [[nodiscard]] Time staying_since() const noexcept { return staying_since_; }

  Registration registration;
  Gate gate;
  Objects objects{devices_};

 private:
  void run_slowly(Need need, const std::function<void()>& call) {
    RoomWait wait{registration.id()};
    std::optional<Shortage> awaited;
    for (bool was_hopeless = false;;) {
      wake_in_turn(need, wait);
      try {
        if (awaited && !wait.is_turn(device(awaited->device), awaited->bytes))
          throw Shortage{*awaited};
        const Gate::Pass pass{gate, need};
        if (!pass) continue;
        call();
        if (wait.has_waited()) staying_since_ = now();
        return;
      } catch (const Shortage& shortage) {
        // A program expects what cannot fit to fail at once. It is tried twice, because the others
        // may have nothing left for the very reason that they have just made the room.
        const bool is_hopeless = !wait.can_help(device(shortage.device), shortage.bytes);
        if (std::exchange(was_hopeless, is_hopeless) && is_hopeless) throw;
        awaited = is_hopeless ? std::nullopt : std::optional{shortage};
        if (awaited) wait_for_room(wait, shortage);
      }
    }
  }

  /// It waits for room until the timeout, whoever has the memory.
  void wake_in_turn(Need need, RoomWait& wait) {
    while (true) {
      try {
        return wake(need, wait);
      } catch (const Shortage& shortage) {
        wait_for_room(wait, shortage);
      }
    }
  }

  void wait_for_room(RoomWait& wait, const Shortage& shortage) {
    if (wait.has_timed_out()) {
      warn(std::string{shortage.what()} + ", and the time to wait for it is over");
      throw Shortage{shortage};
    }
    wait.ask_once(device(shortage.device), shortage.bytes);
  }

  void wake(Need need, const RoomWait& wait) {
    const std::lock_guard lock{changing_};
    restore_contexts_in_turn(wait);
    if (need < Need::memory || status().state == State::awake) return;
    status().state = State::waking;
    try {
      for (const Device& each : devices_) {
        const std::size_t bytes = each.statistics().paused_bytes;
        if (!wait.is_turn(each, bytes)) throw Shortage{each.ordinal(), bytes};
        each.resume();
      }
      objects.put_mappings_back();
    } catch (...) {
      publish();
      status().state = State::asleep;
      throw;
    }
    publish();
    staying_since_ = now();
    gate.note_use();
    status().state = State::awake;
    gate.open(Need::memory);
  }

  /// Waits for the calls in flight and for captures to end, and lets the program go on meanwhile.
  bool with_gate_closed(Need allowed, const std::function<bool()>& is_wanted,
                        const std::function<void()>& change) {
    constexpr Duration most_patience = std::chrono::seconds{2};
    for (Duration patience = std::chrono::milliseconds{20}; is_wanted() && !is_exiting_;) {
      if (const std::lock_guard lock{changing_}; !is_exiting_ && !objects.has_capture()) {
        thread_at_closed_gate_ = std::this_thread::get_id();
        const AtEnd reopen{[&] {
          thread_at_closed_gate_ = std::thread::id{};
          gate.open(allowed_in(status().state));
        }};
        if (!gate.close(allowed, patience)) {
          patience = std::min(2 * patience, most_patience);
        } else if (!objects.has_capture() && is_wanted()) {
          change();
          return true;
        }
      }
      std::this_thread::sleep_for(std::chrono::milliseconds{2});
    }
    return false;
  }

  static Need allowed_in(State state) {
    return state == State::awake  ? Need::memory
           : state == State::deep ? Need::nothing
                                  : Need::progress;
  }

  /// If it fails once memory has gone, the program is asleep, and its next call puts all back.
  std::size_t release(Device* only, std::size_t bytes) {
    if (status().state == State::deep) return 0;
    const AtEnd published{[&] { publish(); }};
    objects.settle();
    status().state = State::asleep;
    std::size_t released = 0;
    try {
      for (Device& each : devices_) {
        if (only != nullptr && only != &each) continue;
        objects.take_mappings_away(each);
        released += each.release(bytes);
      }
    } catch (const Failure&) {
      stay_awake_if_whole();
      throw;
    }
    return released;
  }

  void stay_awake_if_whole() {
    const auto is_whole = [](const Device& each) { return each.statistics().paused_bytes == 0; };
    if (!std::ranges::all_of(devices_, is_whole)) return;
    for (const Device& each : devices_) each.resume();
    objects.put_mappings_back();
    status().state = State::awake;
  }

  void give_back_contexts() {
    if (objects.has_imported()) {
      throw Failure{CUDA_ERROR_NOT_SUPPORTED,
                    "it sleeps, but keeps its context: it has imported memory, and the driver "
                    "cannot restore such a process"};
    }
    // Another exit handler may call the real driver, which would wait for ever for the contexts.
    register_exit_handler();
    set_contexts_away(true);
    try {
      check(LIBVMM(vmm_deep_sleep_begin)());
    } catch (const Failure& failure) {
      // It may have failed after the checkpoint, and have found no room to undo that.
      if (LIBVMM(vmm_deep_sleep_is_asleep)()) {
        status().state = State::deep;
        return;
      }
      set_contexts_away(false);
      throw Failure{failure.code,
                    std::string{"it sleeps, but keeps its context: "} + failure.what()};
    }
    status().state = State::deep;
  }

  /// A restore that runs out of memory is lost for good. So this stays in the line until it is
  /// done, and programs that wake meanwhile leave it the room.
  void restore_contexts_in_turn(const RoomWait& wait) {
    if (status().state != State::deep) return;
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

  void restore_contexts() {
    if (status().state != State::deep) return;
    const vmm_status result = LIBVMM(vmm_deep_sleep_end)();
    if (result == VMM_OUT_OF_MEMORY) {
      const Device* lacking = find_device_without_room_to_restore();
      if (lacking != nullptr) throw Shortage{lacking->ordinal(), lacking->bytes_to_restore()};
    }
    check(result);
    set_contexts_away(false);
    status().state = State::asleep;
    gate.open(Need::progress);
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

  const pid_t pid_ = ::getpid();
  std::mutex changing_;  // Held while the program goes to sleep or wakes.
  std::atomic<std::thread::id> thread_at_closed_gate_;
  std::atomic<Time> staying_since_ = now();
  std::atomic<bool> is_exiting_ = false;
};

}  // namespace vmm::run
