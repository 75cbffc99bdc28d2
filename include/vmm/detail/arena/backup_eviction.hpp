#pragma once

#include <cstddef>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"

namespace vmm::detail {

/// Drops host chunks that are kept for later offloads, until `needed` bytes fit under the cap or
/// none is left. Returns whether it has dropped any.
inline bool drop_spares_over_cap(ArenaState& arena, std::size_t needed) {
  const Account& cap = *arena.backup_context().host_memory().cap();
  return arena.allocator()->host_chunks().drop_spares(excess(cap.used() + needed, cap.limit())) !=
         0;
}

/// Drops backups of resident tags until `needed` bytes fit under the cap, and returns true. If they
/// would not fit even so, or it is not the cap that is short, it drops none. It waits for no other
/// call, so its caller may hold a `TagLock`.
inline bool evict_resident_backups(ArenaState& arena, std::size_t needed) {
  const Account& cap = *arena.backup_context().host_memory().cap();
  if (cap.used() + needed <= cap.limit()) return false;
  arena.backup_context().wait_for_storage();
  const std::size_t shortfall = excess(cap.used() + needed, cap.limit());
  if (shortfall == 0) return true;
  TagLock lock{arena.allocator(), arena.resident_tags_with_host_backups(),
               TagLock::IfBusy::leave_out};
  lock.quiesce();
  std::vector<ArenaTag> tags;
  std::size_t available = 0;
  for (const LockedTag& locked : lock.tags()) {
    const ArenaTag tag = arena.tag(locked);
    if (tag.state->is_paused() || tag.state->is_viewed()) continue;
    available += tag.backups().usage().host_bytes;
    tags.push_back(tag);
  }
  if (available < shortfall) return false;

  std::size_t dropped = 0;
  for (const ArenaTag& tag : tags) {
    tag.backups().for_each_backup([&](Backup& backup) {
      const std::size_t bytes = dropped < shortfall ? backup.host_bytes() : 0;
      if (bytes != 0) backup.discard();
      dropped += bytes;
    });
  }
  arena.backup_context().wait_for_background();
  return true;
}

}  // namespace vmm::detail
