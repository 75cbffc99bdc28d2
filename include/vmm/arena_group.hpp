#pragma once

#include <cstddef>
#include <vector>

#include "vmm/detail/group/group_impl.hpp"
#include "vmm/pausable_arena.hpp"

#ifndef VMM_COMPILED
#include "vmm/detail/group/group_impl-inl.hpp"
#endif

namespace vmm {

/// Several arenas that pause, resume and swap as one: at the same time, and all or none. It is for
/// an engine with an arena on each GPU. Every call is thread-safe, and returns a report for each
/// arena. Each arena's hooks and callbacks run on a thread of its own. `confirm` runs once, on the
/// calling thread, when no arena can fail any more.
///
/// The group keeps what it needs of the arenas alive, so they can be moved. They can still be used
/// one by one. A tag need not be in all of them, but naming one that is in none is an error.
template <Backend B>
class ArenaGroup {
 public:
  /// Throws if one is null, or is named twice.
  explicit ArenaGroup(const std::vector<PausableArena<B>*>& arenas) {
    for (const PausableArena<B>* arena : arenas) {
      if (arena == nullptr) detail::fail(Cause::invalid_argument, "an arena of the group is null");
      impl_.add(arena->impl());
    }
  }

  [[nodiscard]] std::size_t size() const noexcept { return impl_.size(); }

  /// No arena gives back memory until all have saved theirs.
  std::vector<Report> pause(const Tags& tags = Tags::all()) { return pause_with(tags, {}); }
  std::vector<Report> pause_with(const Tags& tags, const PauseOptions& options) {
    return impl_.run(&tags, nullptr, options);
  }

  /// No arena drops a backup until all have their contents back.
  std::vector<Report> resume(const Tags& tags = Tags::all()) { return impl_.resume(tags); }

  /// Offloads `bytes` in each arena. None gives back device memory until all have moved theirs.
  std::vector<Report> offload(const Tags& tags, std::size_t bytes = unlimited) {
    return impl_.offload(tags, bytes);
  }

  /// After a failure `in` is still paused in every arena. Each tag of `out` is resident in all, or
  /// paused in all if it had begun to make room in one.
  std::vector<Report> swap(const Tags& out, const Tags& in) { return swap_with(out, in, {}); }
  std::vector<Report> swap_with(const Tags& out, const Tags& in, const PauseOptions& options) {
    return impl_.run(&out, &in, options);
  }

 private:
  detail::GroupImpl impl_;
};

}  // namespace vmm
