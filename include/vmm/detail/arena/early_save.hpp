#pragma once

#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/file_check.hpp"
#include "vmm/detail/arena/save_plan.hpp"

namespace vmm::detail {

/// How much of the next pause is done now.
enum class EarlySave { storage, contents };

/// `prepare` or `save_ahead`. The tags stay resident, and the device can work on them meanwhile.
inline Report save_early(ArenaState& arena, const Tags& names, const PauseOptions& options,
                         EarlySave what, const ReleaseLimit& limit = {}) {
  TagLock lock{arena.allocator(), names};
  std::vector<ArenaTag> tags;
  for (const LockedTag& tag : lock.tags()) {
    if (tag.has_had_buffer() && !arena.is_paused(tag.name())) tags.push_back(arena.tag(tag));
  }
  check_options(tags, options);
  lock.quiesce(memory_of(tags));

  Reporter reporter{arena.options()};
  try {
    const auto timer = reporter.all(what == EarlySave::storage ? "prepare" : "save_ahead");
    Saver saver{arena.backup_context(), reporter, {}};
    {
      const auto planning = reporter.scanning();
      for (const ArenaTag& tag : tags) untie_lost_files(tag);
      const auto hooks = arena.hooks();
      SavePlan plan{tags, with_defaults(options, *hooks)};
      reporter.report().kept_bytes = plan.kept_bytes();
      if (limit.bytes != unlimited) plan.limit_to(limit.bytes, limit.whole);
      // `prepare` gets the storage for the form in which a pause will save.
      using DeviceIs = SavePlan::DeviceIs;
      plan.add_to(saver, what == EarlySave::storage ? DeviceIs::idle : DeviceIs::working);
    }
    if (what == EarlySave::storage) {
      saver.prepare();
    } else {
      saver.scan(Saver::Order::pinned_first, arena.allocator()->margin());
      saver.start();
      saver.finish();
      saver.digest_stored_bytes();
    }
    if (options.confirm) options.confirm();
  } catch (...) {
    for (const ArenaTag& tag : tags) tag.backups().drop_provisional();
    throw;
  }
  for (const ArenaTag& tag : tags) tag.backups().keep_provisional();
  arena.backup_cache().admit(tags);
  return reporter.report();
}

}  // namespace vmm::detail
