#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/restorer.hpp"
#include "vmm/detail/backup/blocking_saver.hpp"

namespace vmm::detail {

/// The steps that resume some paused and quiesced tags, and the rollback from each. `Operation`
/// puts them in order.
class ResumeSteps {
 public:
  ResumeSteps(ArenaState& arena, TagLock& lock, Reporter& reporter, Arrivals& arrivals,
              std::span<const ArenaTag> tags)
      : arena_(arena), lock_(lock), reporter_(reporter), arrivals_(arrivals), tags_(tags) {}

  /// The addresses in `first` are loaded before the rest.
  void plan(const std::vector<Range>& first) {
    const auto timer = reporter_.scanning();
    restorer_.emplace(arena_.backup_context(), reporter_, arrivals_);
    evicted_bytes_ = 0;
    for (const ArenaTag& tag : tags_) {
      clean_up(tag);
      evicted_bytes_ += tag.memory.evicted_bytes();
      restorer_->add(tag);
    }
    restorer_->plan(first);
    planned_ = true;
  }

  /// The same, but returns false if the device is too full for the streams and tables of a load.
  /// `plan` can then be called once it has room.
  [[nodiscard]] bool try_to_plan(const std::vector<Range>& first) {
    const Reporter before = reporter_;
    try {
      plan(first);
      return true;
    } catch (const Error& error) {
      if (!is_due_to_full_device(error, arena_.device())) throw;
    }
    restorer_.reset();
    reporter_.forget_plans_since(before);
    return false;
  }

  /// After `plan`: whether the device itself, whatever the limits, lacks the memory.
  [[nodiscard]] bool exceeds_free_memory() const {
    return evicted_bytes_ > arena_.device().memory_info().free;
  }

  /// Maps everything, and starts loading. What cannot fit is refused before any memory is taken.
  void start_loading(Restorer::MapEmpty map_empty) {
    if (evicted_bytes_ != 0) {
      const auto timer = reporter_.mapping();
      lock_.check_room_to_restore(memory_of(tags_));
    }
    reporter_.report().restored_bytes = evicted_bytes_;
    restorer_->start_all(map_empty);
  }

  /// For a swap: maps and starts loading a window at a time. Where one does not fit it calls
  /// `make_room`, until that returns false.
  template <class MakeRoom>
  void start_loading_in_turn(MakeRoom make_room) {
    for (std::size_t window = 0; window < restorer_->windows();) {
      try {
        restorer_->map(window);
      } catch (const OutOfMemory& error) {
        if (error.resource() != Resource::device && error.resource() != Resource::quota) throw;
        report_restored_bytes();
        if (!make_room()) throw;
        continue;
      }
      restorer_->start(window++);
    }
    report_restored_bytes();
  }
  void finish_loading() { restorer_->finish(); }

  /// Only now, with the contents on the device, are backups dropped.
  void finish() noexcept {
    arrivals_.close(nullptr);
    {
      const auto timer = reporter_.mapping();
      restorer_.reset();
    }
    for (const ArenaTag& tag : tags_) {
      tag.state->mark_resident();
      if (!tag.retains_backups()) tag.backups().discard();
    }
    arena_.backup_cache().admit(tags_);
  }

  /// After a failure: leaves the tags paused. If a user's work may be running on their memory, they
  /// keep it.
  void roll_back(std::exception_ptr failure) noexcept {
    arrivals_.close(std::move(failure));
    restorer_.reset();
    if (!planned_ || arrivals_.were_awaited()) return;
    for (const ArenaTag& tag : tags_) {
      tag.backups().for_each_segment([&](SegmentBackup& segment) {
        arena_.device().quietly([&] { segment.release_until(segment.released_end); });
      });
    }
  }

 private:
  /// A failure can have left a paused tag with memory, and that or a freeze a segment with the
  /// wrong access.
  static void clean_up(const ArenaTag& tag) {
    const bool needs_clean_up = tag.state->needs_clean_up();
    tag.state->mark_needs_clean_up();  // In case this call fails too.
    if (needs_clean_up && tag.memory.resident_bytes() != 0) {
      tag.memory.synchronize();
      tag.backups().for_each_segment(
          [](SegmentBackup& segment) { segment.release_until(segment.released_end); });
    }
    tag.backups().for_each_segment(
        [&](SegmentBackup& segment) { tag.memory.reapply_access(segment.region); });
  }

  void report_restored_bytes() {
    std::size_t left = 0;
    for (const ArenaTag& tag : tags_) left += tag.memory.evicted_bytes();
    reporter_.report().restored_bytes = evicted_bytes_ - left;
  }

  ArenaState& arena_;
  TagLock& lock_;
  Reporter& reporter_;
  Arrivals& arrivals_;
  const std::span<const ArenaTag> tags_;
  std::optional<Restorer> restorer_;
  std::size_t evicted_bytes_ = 0;
  bool planned_ = false;
};

}  // namespace vmm::detail
