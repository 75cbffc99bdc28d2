#pragma once

// What each process publishes in a file that the others map. Only its owner writes to it, and
// nobody waits for a lock on it, so a process that is killed or stopped holds up no other.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/life_sign.hpp"
#include "common/published.hpp"
#include "common/system.hpp"
#include "policy/standing.hpp"

namespace vmm::run {

/// Of `Status`, and of the messages in channel.hpp. Processes with another are refused.
inline constexpr std::uint32_t format_version = 4;
inline constexpr int max_devices = 32;

/// Text of at most `Size - 1` bytes, which can be shared.
template <std::size_t Size>
struct FixedText {
  static constexpr std::size_t max_size = Size - 1;

  FixedText() = default;
  explicit FixedText(std::string_view text) { text.copy(bytes.data(), max_size); }

  [[nodiscard]] std::string_view view() const {
    return {bytes.begin(), std::find(bytes.begin(), bytes.end() - 1, '\0')};
  }
  bool operator==(const FixedText&) const = default;

  std::array<char, Size> bytes{};
};

using Name = FixedText<128>;
using Token = FixedText<24>;
/// As NVML spells it. Ordinals differ between processes.
using Uuid = FixedText<48>;

enum class State : std::uint32_t { awake, waking, asleep, deep };

struct DeviceStatus {
  Uuid uuid;
  std::atomic<std::uint64_t> limit;
  std::atomic<std::uint64_t> charged;     ///< What counts against the limit, resident or not.
  std::atomic<std::uint64_t> pausable;    ///< Resident, and given back by a sleep.
  std::atomic<std::uint64_t> unpausable;  ///< Resident, and not.
  std::atomic<std::uint64_t> paused;

  // A wait for room.
  std::atomic<std::uint64_t> wanted;
  std::atomic<std::uint64_t> seen_free;  ///< For the processes that have no context here.
  std::atomic<Time> waiting_since;       ///< Zero once the memory is on its way.

  [[nodiscard]] bool is_waiting() const { return waiting_since.load() != Time{}; }
};

/// It is the same in every format.
struct StatusHeader {
  std::uint32_t version = format_version;
  std::int32_t pid = 0;
};

struct Status : StatusHeader {
  LifeSign life;
  std::atomic<Time> heartbeat;  ///< It is renewed at every `publishing_interval`.
  std::uint64_t pid_namespace = 0;
  std::atomic<std::int32_t> priority;
  std::atomic<State> state;
  std::atomic<bool> is_held;  ///< It does not wake until a command tells it to.
  Name name;
  Token group;
  Published<policy::Standing> standing;
  std::atomic<Time> last_use;
  std::atomic<std::uint64_t> host_bytes;
  std::atomic<std::uint64_t> disk_bytes;

  // Since the process started.
  std::atomic<std::uint64_t> sleeps;  ///< Changes from awake to asleep, in whole or in part.
  std::atomic<std::uint64_t> turns;   ///< The times it got memory after waiting for others.
  std::atomic<std::uint64_t> bytes_given;
  std::atomic<std::uint64_t> bytes_restored;
  std::atomic<Duration> waited;  ///< In the waits for room that have ended.

  std::array<DeviceStatus, max_devices> devices;

  /// Null if the process does not see that device.
  [[nodiscard]] const DeviceStatus* find(const Uuid& uuid) const {
    const auto found = std::ranges::find(devices, uuid, &DeviceStatus::uuid);
    return found != devices.end() ? &*found : nullptr;
  }
};

static_assert(std::atomic<Time>::is_always_lock_free);

}  // namespace vmm::run
