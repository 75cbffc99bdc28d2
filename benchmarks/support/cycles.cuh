#pragma once

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <thread>

#include "harness.hpp"
#include "link.cuh"
#include "model.cuh"

namespace bench {

inline void print_phases(const vmm::Report& report) {
  std::printf("      last run, ms: wait %.1f, scan %.1f, pin %.1f, copy %.1f, map %.1f, all %.1f\n",
              1e3 * report.wait_seconds, 1e3 * report.scan_seconds, 1e3 * report.pin_seconds,
              1e3 * report.copy_seconds, 1e3 * report.map_seconds, 1e3 * report.total_seconds);
}

/// For some 10 ms after a pause the driver is still clearing the freed memory, which slows a copy.
inline void stay_paused() { std::this_thread::sleep_for(std::chrono::milliseconds{50}); }

/// The option `--max-size`, which leaves out larger rows. Most rows have `usual` bytes.
inline std::size_t max_size_of(const Harness& harness, std::size_t usual) {
  const std::size_t size = vmm::parse_size(harness.option("--max-size"));
  if (size < usual) throw std::invalid_argument("--max-size is below " + vmm::format_size(usual));
  return size;
}

/// The halves of a cycle that are wanted. Each costs a plain copy.
enum class Timed { pause, resume, both };

/// Timed pauses and resumes of an arena that holds one model, with every byte checked after each.
/// The plain copies run in between, when the arena has no work in the background.
struct Cycles {
  /// `before` runs ahead of each pause, untimed.
  Cycles(
      Link& link, Arena& arena, const Model& model, Timed timed, int count,
      const std::function<void()>& before = [] {}) {
    for (int i = 0; i < count; ++i) {
      before();
      const double pausing = seconds_of([&] { paused = arena.pause(); });
      stay_paused();
      if (timed != Timed::resume)
        pause.add(pausing, link.measure(Direction::to_host, model.size()));
      if (timed == Timed::pause) {
        resumed = arena.resume();
      } else {
        const double copy = link.measure(Direction::to_device, model.size());
        resume.add(seconds_of([&] { resumed = arena.resume(); }), copy);
      }
      model.verify();
    }
  }

  Timings pause;
  Timings resume;
  vmm::Report paused;
  vmm::Report resumed;
};

/// Times resumes that start the instant that a pause ends, with every byte checked after each.
inline Timings immediate_resumes(Link& link, Arena& arena, const Model& model, int count) {
  Timings timings;
  for (int i = 0; i < count; ++i) {
    arena.pause();
    const double seconds = seconds_of([&] { arena.resume(); });
    timings.add(seconds, link.measure(Direction::to_device, model.size()));
    model.verify();
  }
  return timings;
}

}  // namespace bench
