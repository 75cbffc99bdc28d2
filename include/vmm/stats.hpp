#pragma once

#include <cstddef>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// Exact counters for a tag or for all, from the library's own records.
struct Stats {
  std::size_t live_buffers = 0;
  /// The sizes asked for, paused or not. A growable buffer counts its committed pages.
  std::size_t live_bytes = 0;
  /// Device memory held, in whole pages. This is what quotas are charged.
  std::size_t resident_bytes = 0;
  /// Device memory that ending the pause will take.
  std::size_t paused_bytes = 0;
  /// Resident or offloaded, and free for reuse.
  std::size_t cached_bytes = 0;
  /// The part of `cached_bytes` that its stream was not yet seen to have passed.
  std::size_t pending_bytes = 0;
  /// Freed, but kept for a captured graph until `release_held`, or until a capture has ended.
  std::size_t held_bytes = 0;
  /// Addresses.
  std::size_t reserved_bytes = 0;
  /// Host memory that backups hold, in whole host pages.
  std::size_t backup_bytes = 0;
  /// Disk space that backups hold.
  std::size_t disk_bytes = 0;
  /// Host memory that stands in for device memory, paused or not. No quota is charged for it.
  std::size_t offloaded_bytes = 0;

  Stats& operator+=(const Stats& other) noexcept {
    live_buffers += other.live_buffers;
    live_bytes += other.live_bytes;
    resident_bytes += other.resident_bytes;
    paused_bytes += other.paused_bytes;
    cached_bytes += other.cached_bytes;
    pending_bytes += other.pending_bytes;
    held_bytes += other.held_bytes;
    reserved_bytes += other.reserved_bytes;
    backup_bytes += other.backup_bytes;
    disk_bytes += other.disk_bytes;
    offloaded_bytes += other.offloaded_bytes;
    return *this;
  }

  friend bool operator==(const Stats&, const Stats&) = default;
};

}  // namespace vmm
