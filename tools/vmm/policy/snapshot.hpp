#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include "policy/standing.hpp"

namespace vmm::run::policy {

inline constexpr std::uint64_t no_group = 0;

/// A program's memory on one GPU.
struct Usage {
  std::size_t gpu = 0;
  std::uint64_t resident = 0;  ///< What it could give.
  std::uint64_t wanted = 0;    ///< What it needs besides, unless it is running.
  std::uint64_t paused = 0;    ///< What it has given. A wake wants that too.
};

struct ProgramState : Standing {
  /// All zeros for a GPU that it does not use.
  [[nodiscard]] Usage on(std::size_t gpu) const {
    const auto found = std::ranges::find(gpus, gpu, &Usage::gpu);
    return found != gpus.end() ? *found : Usage{gpu};
  }

  /// Whether `other` has or wants memory on a GPU on which this one wants some.
  [[nodiscard]] bool competes_with(const ProgramState& other) const {
    return std::ranges::any_of(gpus, [&](const Usage& own) {
      const Usage theirs = other.on(own.gpu);
      return own.wanted != 0 && (theirs.resident != 0 || theirs.wanted != 0);
    });
  }

  /// The order of the queue: by priority, then requests, then by arrival.
  [[nodiscard]] bool outranks(const ProgramState& other) const { return rank() < other.rank(); }

  std::uint64_t id = 0;
  std::uint64_t group = no_group;  ///< The same in all processes of one `vmm run`.
  int priority = 0;
  bool is_asleep = false;  ///< In whole or in part.
  bool is_in_deep_sleep = false;
  bool is_stopped = false;
  std::vector<Usage> gpus;

 private:
  [[nodiscard]] std::tuple<std::int64_t, Place, std::uint64_t> rank() const {
    return {-std::int64_t{priority}, place(), id};
  }
};

/// All that the policy knows.
struct Snapshot {
  Time now{};
  std::vector<std::uint64_t> free;  ///< By GPU.
  std::vector<ProgramState> programs;
};

}  // namespace vmm::run::policy
