#pragma once

// When each byte of the layers in host memory is copied to the device, as a pure function.
//
// A use starts some copies and its end waits for them, so that no work is left running between
// uses, where a graph capture may end. The copy of one layer is therefore spread over the uses that
// come before it, by the time that each takes. A pass follows the one before, so the last uses copy
// for the first layers.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "vmm/detail/base/range.hpp"

namespace vmm::detail {

/// One use in a pass.
struct PassStep {
  double seconds = 0;                      ///< Of filling its slot, and of the work on it.
  std::size_t bytes = 0;                   ///< To be copied ahead for it.
  std::optional<std::size_t> buffer = {};  ///< The prefetch buffer for those, if there are any.
};

/// Some bytes of the image of one step's layer.
struct Prefetch {
  std::size_t step = 0;
  Range bytes;
};

/// The copies that each step starts.
using PrefetchSchedule = std::vector<std::vector<Prefetch>>;

/// A step copies for the next layer that needs it, and at least its share of what that still lacks.
/// If that is less than the pass's average rate, it also copies for the layer after that, as long
/// as that layer's buffer is free.
inline PrefetchSchedule schedule_prefetches(std::span<const PassStep> steps) {
  const std::size_t count = steps.size();
  PrefetchSchedule schedule(count);
  std::vector<std::size_t> targets;  // Positions from `count` on are those of the next pass.
  double all_bytes = 0;
  double all_seconds = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (steps[i].buffer) targets.push_back(i);
    all_bytes += static_cast<double>(steps[i].bytes);
    all_seconds += steps[i].seconds;
  }
  if (targets.empty()) return schedule;
  targets.push_back(targets.front() + count);

  const auto step_at = [&](std::size_t position) -> auto& { return steps[position % count]; };
  std::vector<std::size_t> copied(targets.size());
  // Returns how many of the `wanted` bytes there were to copy.
  const auto copy = [&](std::size_t position, std::size_t target, double wanted) {
    const auto left = static_cast<double>(step_at(targets[target]).bytes - copied[target]);
    const auto bytes = static_cast<std::size_t>(std::clamp(wanted, 0.0, left));
    const Range range{copied[target], copied[target] + bytes};
    if (bytes != 0) schedule[position % count].push_back({targets[target] % count, range});
    copied[target] = range.end;
    return static_cast<double>(bytes);
  };
  const auto share = [](double part, double whole) { return whole > 0 ? part / whole : 0; };

  for (std::size_t next = 1; next < targets.size(); ++next) {
    const PassStep& target = step_at(targets[next]);
    const bool is_other_buffer_next =
        next + 1 < targets.size() && step_at(targets[next + 1]).buffer != target.buffer;
    double seconds_left = 0;
    for (auto at = targets[next - 1]; at < targets[next]; ++at) seconds_left += step_at(at).seconds;

    for (auto at = targets[next - 1]; at < targets[next]; ++at) {
      const double seconds = step_at(at).seconds;
      const double average = all_bytes * share(seconds, all_seconds);
      const auto left = static_cast<double>(target.bytes - copied[next]);
      const double due = at + 1 == targets[next] ? left : left * share(seconds, seconds_left);
      const double taken = copy(at, next, std::max(due, average));
      if (is_other_buffer_next && at != targets[next - 1]) copy(at, next + 1, average - taken);
      seconds_left -= seconds;
    }
  }
  return schedule;
}

}  // namespace vmm::detail
