#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "vmm/pause_options.hpp"

namespace vmm {

/// Any `std::chrono` duration converts to this.
using Seconds = std::chrono::duration<double>;

/// The time that never passes.
inline constexpr Seconds forever{std::numeric_limits<double>::infinity()};

struct ModelOptions {
  /// Among idle models, those of the lowest priority are evicted first.
  int priority = 0;
  /// Once awake it is never evicted, except by `Residency::sleep`.
  bool pinned = false;
  /// For this long after a wake, no other model's wake evicts it.
  Seconds minimum_stay{0};
  /// After this long without a lease it is evicted, even if nobody needs the room.
  Seconds idle_timeout = forever;
};

/// For one call of `acquire` or `acquire_streamed`.
struct AcquireOptions {
  /// After this the call throws `Cause::timed_out`. A wake that has begun goes on.
  Seconds timeout{300};
  /// The bytes to load first, as in `ResumeOptions`. Of callers who share a wake, the first
  /// decides.
  std::vector<ByteRange> order = {};
  /// Called about every 10 ms while the call waits, on its thread. It can end the wait by throwing.
  std::function<void()> check_cancelled = {};
};

/// The state of a model, and what has happened to it since it was added.
struct ModelStats {
  bool is_awake = false;
  std::size_t leases = 0;   ///< Those that live now.
  std::size_t waiters = 0;  ///< Calls that wait for a lease now.

  std::uint64_t hits = 0;    ///< Leases that needed no wake.
  std::uint64_t misses = 0;  ///< Leases that waited for one.
  std::uint64_t wakes = 0;
  std::uint64_t failed_wakes = 0;
  std::uint64_t evictions = 0;  ///< The times that it gave back some or all of its memory.
  std::uint64_t timeouts = 0;
  std::uint64_t loaded_bytes = 0;  ///< Copied to the device by its wakes, as stored.
  std::uint64_t saved_bytes = 0;   ///< Copied from the device by its evictions, as stored.
  double wait_seconds = 0;         ///< The sum over all calls that waited for a lease.
};

}  // namespace vmm
