#pragma once

#include <cstddef>
#include <cstdio>
#include <functional>
#include <string>
#include <thread>

#include "cuda_pinned.hpp"
#include "harness.hpp"
#include "model.cuh"

namespace bench {

/// One plain pinned copy of `size` random bytes: L in each direction, and both at once.
struct Link {
  Link(Harness& harness, const Device& device, std::size_t bytes) : size(bytes) {
    Arena arena{device};
    const Model model{arena, "link", {size, size}};
    const Pinned host{device, 2 * size};
    const vmm::Stream<vmm::Cuda> streams[2] = {vmm::Stream{device}, vmm::Stream{device}};
    const auto copy = [&](bool outwards, bool inwards) {
      Samples samples;
      for (int i = 0; i < harness.repeats(); ++i) {
        samples.time([&] {
          if (outwards) streams[0].copy(host.data(), model.buffers()[0].data(), size);
          if (inwards) streams[1].copy(model.buffers()[1].data(), host.data() + size, size);
          device.synchronize();
        });
      }
      return samples;
    };
    device.copy(host.data() + size, model.buffers()[1].data(), size);
    const Samples outwards = copy(true, false);
    const Samples inwards = copy(false, true);
    const Samples two_way = copy(true, true);
    model.verify();
    out.size = outwards.median();
    in.size = inwards.median();
    both.size = two_way.median();
    harness.row("L: " + vmm::format_size(size) + " to the host", outwards, ms);
    harness.row("L: " + vmm::format_size(size) + " to the device", inwards, ms);
    harness.row("L2: both at once", two_way, ms);
  }

  /// L for another size.
  [[nodiscard]] Unit scaled(Unit unit, std::size_t bytes) const {
    return {unit.name, unit.size * static_cast<double>(bytes) / static_cast<double>(size)};
  }

  std::size_t size;
  Unit out{"L", 0};
  Unit in{"L", 0};
  Unit both{"L2", 0};
};

inline void print_phases(const vmm::Report& report) {
  std::printf("      last run, ms: wait %.1f, scan %.1f, pin %.1f, copy %.1f, map %.1f, all %.1f\n",
              1e3 * report.wait_seconds, 1e3 * report.scan_seconds, 1e3 * report.pin_seconds,
              1e3 * report.copy_seconds, 1e3 * report.map_seconds, 1e3 * report.total_seconds);
}

/// For some 10 ms after a pause the driver is still clearing the freed memory, which slows a copy.
inline void stay_paused() { std::this_thread::sleep_for(std::chrono::milliseconds{50}); }

/// Timed pauses and resumes of everything in an arena, with every byte checked after each.
struct Cycles {
  /// `before` runs ahead of each pause, untimed.
  Cycles(Arena& arena, const Model& model, int count, const std::function<void()>& before = [] {}) {
    for (int i = 0; i < count; ++i) {
      before();
      pause.time([&] { paused = arena.pause(); });
      stay_paused();
      resume.time([&] { resumed = arena.resume(); });
      model.verify();
    }
  }

  Samples pause;
  Samples resume;
  vmm::Report paused;
  vmm::Report resumed;
};

}  // namespace bench
