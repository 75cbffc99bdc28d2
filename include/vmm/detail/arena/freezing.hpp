#pragma once

#include "vmm/detail/arena/arena.hpp"

namespace vmm::detail {

/// Makes a sealed tag read-only or writable. After a failure it is as it was.
template <Backend B>
void set_access_limit(Books<B>& books, const Member<B>& member, Access most) {
  Tag<B>& tag = *member.tag;
  const bool frozen = most == Access::read;
  if (tag.frozen == frozen) return;
  if (tag.resident_bytes() != 0) tag.rights.settle();
  set_rights(books, tag, tag.rights.capped(most));
  if (!frozen && !tag.paused) {
    member.for_each_backup([](Span<B>&, Backup<B>& backup) {
      for (auto& entry : backup.pieces()) entry.second.current = false;
    });
  }
  const Lock lock = books.lock_to_clean_up();
  tag.frozen = frozen;
}

}  // namespace vmm::detail
