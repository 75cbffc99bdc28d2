#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <stdexcept>
#include <utility>

#include "common/event_log.hpp"
#include "common/registration.hpp"
#include "shim/cuda_sleeper.hpp"
#include "shim/cuda_waiting_call.hpp"
#include "shim/gate.hpp"
#include "shim/model/objects.hpp"
#include "shim/overflow/mover.hpp"
#include "shim/steering.hpp"

namespace vmm::run {

/// This process's use of its GPUs. It is thread-safe.
class Program {
  std::deque<Device> devices_;  // It comes before `objects`.

 public:
  /// What a context takes, with its first kernels. The driver does not say.
  static constexpr std::size_t context_bytes = std::size_t{768} << 20U;

  /// The driver must have been initialised.
  Program() {
    UsedFunction::look_up_all();
    Status& own = status();
    own.pid = ::getpid();
    own.heartbeat = now();
    own.pid_namespace = own_pid_namespace();
    own.overflow = settings().overflow;
    own.name = Name{settings().name};
    own.group = Token{settings().group};
    int count = 0;
    check(REAL(cuDeviceGetCount)(&count), "cuDeviceGetCount");
    if (count > max_devices) throw std::runtime_error{"there are more than 32 devices"};
    for (int i = 0; i < count; ++i) devices_.emplace_back(i, own.devices.at(devices_.size()));
    steering.publish();
    log_event("start", {{"id", registration.id()}});
  }

  [[nodiscard]] Status& status() const noexcept { return registration.status(); }

  Device& device(int ordinal) {
    const auto index = static_cast<std::size_t>(ordinal);
    if (index >= devices_.size())
      throw Failure{CUDA_ERROR_INVALID_DEVICE, "there is no such device"};
    return devices_[index];
  }

  [[nodiscard]] bool has_arena() const { return std::ranges::any_of(devices_, &Device::arena); }

  /// Makes a call once what it needs is there. If it throws `Shortage`, it is made again when
  /// other programs have given room. With an overflow, it is also made again when the program's own
  /// memory has moved to suit it.
  template <class Call>
  void run(Need need, Call call) {
    while (true) {
      const Mover::Counts before = mover.counts();
      try {
        return run_in_turn(need, call);
      } catch (const OutOfRoom& lack) {
        if (!mover.make_room(device(lack.device), lack.requested_bytes, before)) throw;
      } catch (const IsOffloaded& memory) {
        if (!mover.bring_back(device(memory.device), memory.ranges, before)) throw;
      }
    }
  }

  /// Call it inside the gate, before a context is destroyed or reset.
  void before_context_ends(CUcontext context) { sleeper.forget_context(context); }

  void register_exit_handler() noexcept { sleeper.register_exit_handler(); }

  Registration registration;
  Steering steering{registration.status(), devices_};
  Gate gate;
  Objects objects{devices_};
  Participant participant{registration, devices_};
  Sleeper sleeper{gate, devices_, objects, participant};
  Mover mover{gate, sleeper, objects, registration.status()};

 private:
  template <class Call>
  void run_in_turn(Need need, Call& call) {
    std::optional<Shortage> shortage;
    try {
      if (const Gate::Pass pass{gate, need}) return call();
    } catch (const Shortage& caught) {
      shortage = caught;
    }
    // The CUDA runtime inside libvmm makes a few calls through the shim's exports.
    if (Sleeper::is_at_work_on_this_thread()) return call();
    WaitingCall{gate, sleeper, participant, objects, need, std::move(shortage)}.make(
        std::ref(call));
  }
};

}  // namespace vmm::run
