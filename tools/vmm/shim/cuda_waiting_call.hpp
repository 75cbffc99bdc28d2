#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "shim/cuda_room.hpp"
#include "shim/cuda_sleeper.hpp"
#include "shim/interrupt_watch.hpp"
#include "shim/signals.hpp"

namespace vmm::run {

/// A call that could not be made at once. It waits outside the gate, so that the program can be put
/// to sleep meanwhile, and signal handlers run whenever it waits.
class WaitingCall {
 public:
  enum class Cause { gate, room };

  WaitingCall(Gate& gate, Sleeper& sleeper, const std::deque<Device>& devices,
              const std::string& own_id, Need need)
      : gate_(gate), sleeper_(sleeper), devices_(devices), need_(need), room_(own_id) {}

  void make(const std::function<void()>& call, Cause cause) try {
    std::optional<Shortage> awaited;
    for (bool was_hopeless = false;;) {
      wait_for_gate();
      try {
        const Gate::Pass pass{gate_, need_};
        if (!pass) continue;
        if (awaited && !room_.is_turn(device_of(*awaited), awaited->bytes))
          throw Shortage{*awaited};
        // A first try can wait for the device. One that has lacked room is made many times.
        cause == Cause::gate ? signals_.allow(call) : call();
        if (room_.has_waited()) sleeper_.begin_stay();
        return;
      } catch (const Shortage& shortage) {
        cause = Cause::room;
        // A program expects what cannot fit to fail at once. It is tried twice, because the others
        // may have nothing left for the very reason that they have just made the room.
        const bool is_hopeless = !room_.can_help(device_of(shortage), shortage.bytes);
        if (std::exchange(was_hopeless, is_hopeless) && is_hopeless) throw;
        awaited = is_hopeless ? std::nullopt : std::optional{shortage};
        if (awaited) wait_for_room(shortage);
      }
    }
  } catch (const ForkedInHandler&) {
    throw Failure{CUDA_ERROR_NOT_INITIALIZED, "a forked child cannot use the driver"};
  }

 private:
  [[nodiscard]] const Device& device_of(const Shortage& shortage) const {
    return devices_.at(static_cast<std::size_t>(shortage.device));
  }

  /// It wakes the program if need be, and for that waits for room whoever has the memory.
  void wait_for_gate() {
    while (true) {
      try {
        return wait_or_wake();
      } catch (const Shortage& shortage) {
        wait_for_room(shortage);
      }
    }
  }

  void wait_or_wake() {
    const Gate::Waiter waiter{gate_, need_};
    while (true) {
      const std::uint32_t seen = gate_.changes().value();
      if (waiter.may_pass() || sleeper_.try_to_wake(need_, room_, signals_)) return;
      signals_.allow([&] { gate_.changes().wait(seen); });
    }
  }

  void wait_for_room(const Shortage& shortage) {
    if (!interrupts_) interrupts_.emplace();
    const bool is_interrupted = interrupts_->is_interrupted();
    if (is_interrupted || room_.has_timed_out()) {
      room_.report_delays();
      warn(std::string{shortage.what()} + (is_interrupted
                                               ? ", and a signal has ended the wait for it"
                                               : ", and the time to wait for it is over"));
      throw Shortage{shortage};
    }
    const auto is_wanted = [&] {
      signals_.allow([] {});
      return !interrupts_->is_interrupted();
    };
    if (room_.ask_once(device_of(shortage), shortage.bytes, is_wanted)) return;
    signals_.allow([] { std::this_thread::sleep_for(std::chrono::milliseconds{10}); });
  }

  const DeferredSignals signals_;  // It comes first, since the others' destructors need it too.
  Gate& gate_;
  Sleeper& sleeper_;
  const std::deque<Device>& devices_;
  const Need need_;
  RoomWait room_;
  std::optional<InterruptWatch> interrupts_;
};

}  // namespace vmm::run
