#pragma once

#include <functional>
#include <string>
#include <vector>

#include "vmm/pause_options.hpp"

namespace vmm {

/// For a framework that is built on an arena, and has to follow all of its tags. The hooks run
/// whoever changes a tag: a direct call, a transfer, a group or a residency. Like a tag's own, they
/// run on the thread that does the work, with no mutex held.
struct ArenaHooks {
  /// Runs once in a pause, release or swap, with the tags that are to lose memory, even if they
  /// have lost some already. That is after their own `before_unmap`, and it can still allocate and
  /// free in them. It does not run if there are none, or one is leased. If it throws, the call
  /// fails. It also runs before memory of tags that are not paused is offloaded or brought back.
  std::function<void(const std::vector<std::string>& tags)> before_unmap = {};
  /// Runs once at the end of each call that may have changed whether the tags are paused or frozen,
  /// also if that failed, and always if `before_unmap` ran. `is_paused` and `is_frozen` give the
  /// new state, the tags' own `after_remap` is still to come, and no other call can change them
  /// yet. If it throws, the call throws, and the change stands.
  std::function<void(const std::vector<std::string>& tags)> after_change = {};
  /// Stands in for `PauseOptions::find_unused` in calls that give none.
  std::function<std::vector<ByteRange>()> find_unused = {};
};

}  // namespace vmm
