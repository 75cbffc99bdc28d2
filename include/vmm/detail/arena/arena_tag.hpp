#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "vmm/detail/allocator/locked_tag.hpp"
#include "vmm/detail/arena/tag_state.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// A locked tag, as the allocator and the arena each know it.
struct ArenaTag {
  LockedTag memory;
  TagState* state;
  std::shared_ptr<const TagOptions> options;

  [[nodiscard]] TagBackups& backups() const noexcept { return state->backups(); }

  [[nodiscard]] bool retains_backups() const noexcept {
    return options->retain || options->detect_changes || options->contents == Contents::frozen;
  }

  /// Throws if the tag is leased.
  [[nodiscard]] LeaseBlock block_leases(std::string_view operation) const {
    return {state->lease_flag(), memory.name(), operation};
  }

  // These need the tag quiesced. After a failure it is as it was.

  void freeze() const {
    if (state->is_frozen()) return;
    const LeaseBlock no_leases = block_leases("freeze");
    if (state->is_streamed()) {
      fail(Cause::invalid_state, "freeze: " + quoted_tag(memory.name()) + " is streamed");
    }
    memory.limit_access(Access::read);
    state->mark_frozen();
  }

  /// For a paused tag, whose resume changes the access to any memory that it still has.
  void freeze_when_resumed() const {
    if (state->is_streamed()) return;
    memory.limit_access_later(Access::read);
    state->mark_frozen();
  }

  void unfreeze() const {
    if (!state->is_frozen()) return;
    const LeaseBlock no_leases = block_leases("unfreeze");
    memory.limit_access(Access::read_write);
    state->mark_unfrozen();
  }
};

inline std::vector<LockedTag> memory_of(std::span<const ArenaTag> tags) {
  std::vector<LockedTag> locked;
  locked.reserve(tags.size());
  for (const ArenaTag& tag : tags) locked.push_back(tag.memory);
  return locked;
}

inline std::vector<std::string> names_of(std::span<const ArenaTag> tags) {
  std::vector<std::string> names;
  names.reserve(tags.size());
  for (const ArenaTag& tag : tags) names.push_back(tag.memory.name());
  return names;
}

}  // namespace vmm::detail
