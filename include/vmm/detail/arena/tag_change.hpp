#pragma once

#include <memory>
#include <string_view>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"

namespace vmm::detail {

/// A change to one tag that moves no memory. Making it locks and quiesces the tag.
class TagChange {
 public:
  TagChange(ArenaState& arena, std::string_view name)
      : arena_(arena), lock_(arena.allocator(), name) {
    lock_.quiesce();
  }

  /// Calls `change(tag)`, unless the name is unknown, and then any hook that has become due.
  template <class Change>
  void run(Change change) {
    if (lock_.tags().empty()) return;
    try {
      change(arena_.tag(lock_.tags().front()));
    } catch (...) {
      arena_.device().quietly([&] { run_after_change(); });
      throw;
    }
    run_after_change();
  }

  /// For `change` to call before it may alter whether the tag is paused or frozen.
  void make_hook_due() { hooks_ = arena_.hooks(); }

 private:
  void run_after_change() {
    if (!hooks_ || !hooks_->after_change) return;
    lock_.reopen();
    hooks_->after_change({lock_.tags().front().name()});
  }

  ArenaState& arena_;
  std::shared_ptr<const ArenaHooks>
      hooks_;  // Before the lock, so that they are destroyed after it.
  TagLock lock_;
};

}  // namespace vmm::detail
