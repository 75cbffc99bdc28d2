#pragma once

// A job is the processes of one `vmm run` that each have a GPU of their own. They may be connected
// by collective operations, whose work on one GPU cannot end until the other processes have taken
// part. If two jobs each had some of the GPUs, neither could go on or give. So a job gives as a
// whole, and wakes as a whole.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <optional>
#include <set>
#include <vector>

#include "policy/snapshot.hpp"

namespace vmm::run::policy {

/// The one on which it would have most if it were awake and served, if any.
inline std::optional<std::size_t> main_gpu_of(const ProgramState& program) {
  const auto size = [](const Usage& usage) {
    return usage.resident + std::max(usage.wanted, usage.paused);
  };
  const auto most = std::ranges::max_element(program.gpus, {}, size);
  return most != program.gpus.end() && size(*most) != 0 ? std::optional{most->gpu} : std::nullopt;
}

/// The indices of the other processes of a program's job. Processes that share a GPU may have to
/// take turns with each other, so their group is no job.
inline std::vector<std::size_t> peers_of(const Snapshot& snapshot, const ProgramState& program) {
  if (program.group == no_group) return {};
  std::vector<std::size_t> peers;
  std::set<std::size_t> gpus;
  for (std::size_t i = 0; i < snapshot.programs.size(); ++i) {
    const ProgramState& other = snapshot.programs[i];
    if (other.group != program.group || other.is_stopped) continue;
    const std::optional<std::size_t> gpu = main_gpu_of(other);
    if (gpu && !gpus.insert(*gpu).second) return {};
    if (&other != &program && gpu) peers.push_back(i);
  }
  return peers;
}

/// How long a wake waits for the other processes of its job to make their next calls.
inline constexpr Duration patience_for_peers = 3s;

/// Whether a sleeping peer will probably want to wake too, since the two stopped working together.
inline bool is_about_to_wake(const ProgramState& peer, const ProgramState& waiter) {
  return peer.is_asleep && peer.phase == Phase::running &&
         std::chrono::abs(peer.last_use - waiter.last_use) < patience_for_peers;
}

/// Whether a process that has just woken holds back its call. It can still give as long as it has
/// queued no work, should another program take the memory that was freed for its peers.
inline bool awaits_wake_of_peer(const Snapshot& snapshot, const ProgramState& program) {
  return std::ranges::any_of(peers_of(snapshot, program), [&](std::size_t index) {
    const ProgramState& peer = snapshot.programs[index];
    const bool has_just_given =
        !peer.slept_while_idle && snapshot.now < peer.last_use + patience_for_peers;
    return peer.is_giving || (peer.is_asleep && (peer.phase != Phase::running || has_just_given));
  });
}

/// Gives an allocation the best place in the queue that a peer has, since that may be waiting for
/// it in a collective operation.
inline void rank_with_job(Standing& standing, const Snapshot& snapshot,
                          const ProgramState& waiter) {
  if (standing.purpose != Purpose::allocation) return;
  for (const std::size_t index : peers_of(snapshot, waiter)) {
    const ProgramState& peer = snapshot.programs[index];
    const bool is_active = peer.is_busy || peer.phase != Phase::running;
    if (!is_active || standing.place() <= peer.place()) continue;
    standing.urgency = peer.urgency;
    standing.queued_at = peer.queued_at;
  }
}

}  // namespace vmm::run::policy
