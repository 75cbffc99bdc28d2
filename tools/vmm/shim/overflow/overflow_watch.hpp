#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "shim/cuda_program.hpp"
#include "shim/overflow/write_detection.hpp"
#include "shim/retry_delay.hpp"

namespace vmm::run {

/// Finds out which offloaded chunks the program has begun to use, and has them brought back. If
/// that does not work it says why, once.
class OverflowWatch {
 public:
  explicit OverflowWatch(Program& program)
      : program_(program), logged_(program.participant.devices.size()) {}

  /// Call it several times a second.
  void look() {
    log_changes();
    if (!retry_.is_over() || !is_awake()) return;
    try {
      sample();
      for (int ordinal = 0; ordinal < program_.objects.device_count(); ++ordinal)
        program_.mover.improve(program_.device(ordinal));
      retry_.reset();
    } catch (const HeldUp&) {
      return;  // The drain backs off by itself.
    } catch (const std::exception& error) {
      retry_.note_failure();
      if (!std::exchange(has_warned_, true))
        warn(settings().name + " cannot bring offloaded memory back: " + error.what());
    }
  }

 private:
  /// The program may also sleep deeply through a libvmm of its own.
  [[nodiscard]] bool is_awake() const {
    return program_.status().state == State::awake && !LIBVMM(vmm_deep_sleep_is_asleep)();
  }

  /// Only a program that has used its devices can have written anything.
  void sample() {
    const Gate::Pass no_sleep{program_.gate, Need::context};
    const Time start = now();
    if (!no_sleep || program_.gate.last_use() < sampled_at_) return;
    std::uint64_t offloaded = 0;
    for (const Device& device : program_.participant.devices)
      offloaded += device.status().offloaded;
    sampler_.make_pass(program_.objects.movable_chunks(), offloaded, [&] { return is_awake(); });
    sampled_at_ = start;
  }

  void log_changes() {
    for (const Device& device : program_.participant.devices) {
      const std::uint64_t bytes = device.status().offloaded;
      if (std::exchange(logged_[static_cast<std::size_t>(device.ordinal())], bytes) != bytes)
        log_event("overflow", {{"gpu", device.status().uuid.view()}, {"offloaded_bytes", bytes}});
    }
  }

  Program& program_;
  WriteSampler sampler_;
  std::vector<std::uint64_t> logged_;  // What each device had offloaded at its last event.
  Time sampled_at_{};
  RetryDelay retry_{std::chrono::minutes{1}};
  bool has_warned_ = false;
};

}  // namespace vmm::run
