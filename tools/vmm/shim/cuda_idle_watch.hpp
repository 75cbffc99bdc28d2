#pragma once

#include <algorithm>
#include <exception>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "shim/cuda_program.hpp"
#include "shim/retry_delay.hpp"

namespace vmm::run {

inline bool is_idle_for(const Program& program, Duration duration) {
  return now() >= program.gate.last_use() + duration;
}

/// Puts an idle program to sleep, and later into a deep sleep. If that does not work it says why,
/// once until it has worked.
class IdleWatch {
 public:
  explicit IdleWatch(Program& program) noexcept : program_(program) {}

  /// Call it several times a second.
  void look() {
    const Time start = now();
    if (const Time last_use = program_.gate.last_use();
        std::exchange(last_use_, last_use) != last_use) {
      held_up_since_.reset();
      retry_.reset();
    }
    if (program_.status().state == State::deep) was_deep_at_ = start;
    try {
      program_.sleeper.publish();
      if (!retry_.is_over()) return;
      if (program_.sleeper.sleep({[&] { return is_due(); }})) said_.clear();
      if (program_.sleeper.sleep_deeply({[&] { return is_deep_sleep_due(); }})) {
        was_deep_at_ = now();
        said_.clear();
      }
    } catch (const HeldUp& obstacle) {
      if (!held_up_since_) held_up_since_ = start;
      if (now() >= *held_up_since_ + std::min(silent_wait, settings().timeout)) {
        say(" cannot sleep yet: ", obstacle);
      }
    } catch (const std::exception& error) {
      // The cause may go away, as when the spill directory appears, but each try can copy much.
      retry_.note_failure();
      say(program_.status().state == State::awake || is_due() ? " cannot sleep: "
                                                              : " cannot sleep deeply: ",
          error);
    }
  }

 private:
  [[nodiscard]] bool is_due() const {
    const Status& status = program_.status();
    // One that has given room is asleep with the rest of its memory, which it keeps while it waits
    // to wake.
    const bool has_rest =
        status.state == State::asleep &&
        std::ranges::any_of(status.devices,
                            [](const DeviceStatus& each) { return each.pausable != 0; }) &&
        std::ranges::none_of(status.devices, &DeviceStatus::is_waiting);
    return (status.state == State::awake || has_rest) && is_idle_for(program_, settings().idle);
  }

  /// A query ends a deep sleep without counting as a use, so the time starts again then too. A
  /// process that has only counted the devices has no context to give back.
  [[nodiscard]] bool is_deep_sleep_due() const {
    const Status& status = program_.status();
    return is_idle_for(program_, settings().deep_idle) &&
           now() >= was_deep_at_ + settings().deep_idle && program_.has_arena() &&
           (status.state == State::awake || status.state == State::asleep) &&
           std::ranges::none_of(status.devices, &DeviceStatus::is_waiting);
  }

  void say(const std::string& kind, const std::exception& reason) {
    if (said_.insert(kind).second) warn(settings().name + kind + reason.what());
  }

  Program& program_;
  Time last_use_{};
  Time was_deep_at_{};
  RetryDelay retry_{std::chrono::minutes{10}};
  std::optional<Time> held_up_since_;
  std::set<std::string> said_;
};

}  // namespace vmm::run
