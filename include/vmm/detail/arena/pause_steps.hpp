#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/file_check.hpp"
#include "vmm/detail/arena/hoarding_check.hpp"
#include "vmm/detail/arena/pause_saver.hpp"
#include "vmm/detail/arena/restorer.hpp"
#include "vmm/detail/arena/save_plan.hpp"
#include "vmm/detail/backup/saver.hpp"
#include "vmm/pause_options.hpp"

namespace vmm::detail {

/// The steps that pause some locked tags, and the rollback from each. `Operation` puts them in
/// order.
class PauseSteps {
 public:
  PauseSteps(ArenaState& arena, TagLock& lock, Reporter& reporter, std::span<const ArenaTag> tags,
             const PauseOptions& options, const ReleaseLimit& limit)
      : arena_(arena),
        lock_(lock),
        reporter_(reporter),
        tags_(tags),
        options_(options),
        limit_(limit) {}

  /// Runs the hooks, stops the tags from changing, and waits until no work uses them.
  void quiesce(const ArenaHooks& hooks) {
    const auto timer = reporter_.waiting();
    check_options(tags_, options_);
    for (const ArenaTag& tag : tags_) {
      if (!tag.state->is_paused() && tag.options->before_unmap) tag.options->before_unmap();
      ++hooks_run_;
    }
    if (hooks.before_unmap) hooks.before_unmap(names_of(tags_));
    lock_.quiesce(memory_of(tags_));
    phase_ = Phase::saving;
    for (const ArenaTag& tag : tags_) {
      refuse_if_exported(tag);
      // An importer can write even to a frozen tag.
      if (tag.memory.forget_exports() && !tag.state->is_paused()) tag.backups().mark_outdated();
    }
    resident_before_ = resident_bytes();
    for (const ArenaTag& tag : tags_) tag.memory.synchronize();
  }

  /// Finds what has to be copied, and gets the storage for it.
  void scan(Saver::Order order) {
    if (traits_of(device()).may_hoard_reserved) hoarding_.emplace(arena_);
    for (const ArenaTag& tag : tags_) {
      const auto timer = reporter_.mapping();
      tag.memory.trim_cache();
    }
    plan();
    saver_->scan(order);
  }

  void start_saving() { saver_->start(); }

  /// After `start_saving`: whether no copy is left to wait for.
  [[nodiscard]] bool is_saved() const noexcept { return saver_->is_finished(); }

  /// For a swap: until `roll_back`, the memory that is given back is offered to `reusable`.
  void offer_memory_to(ReusableChunks* reusable) noexcept { reusable_ = reusable; }

  /// For a swap: gives back one more window as soon as it is saved. Returns false once none is
  /// left.
  ///
  /// On a full device, the first memory that is created after a release takes milliseconds, and a
  /// window at a time would triple the swap's time. So there, all that are saved go together.
  bool release_more(bool is_device_full) {
    if (phase_ == Phase::done) return false;
    bool has_released = false;
    while (next_to_release_ < plan_->segments().size()) {
      const PlannedSegment& planned = plan_->segments()[next_to_release_];
      const std::optional<std::size_t> end = end_of_next_window(planned);
      if (!end) {
        ++next_to_release_;
        continue;
      }
      if (has_released && !saver_->has_saved_until(planned.number, *end)) return true;
      saver_->finish_until(planned.number, *end);
      const auto timer = reporter_.mapping();
      phase_ = Phase::releasing;
      planned.segment->release_until(*end, reusable_);
      if (!is_device_full) return true;
      has_released = true;
    }
    if (has_released) return true;
    unmap();
    finish();
    return true;
  }

  /// Saves the rest, and unmaps the memory. That can fail, and can be undone.
  void unmap() {
    if (phase_ == Phase::done) return;
    unmap_beside_copies();
    saver_->finish();
    const auto timer = reporter_.mapping();
    phase_ = Phase::releasing;
    for (const PlannedSegment& planned : plan_->segments()) {
      planned.segment->region.unmap({0, planned.end});
    }
  }

  /// After `unmap`: gives back the memory. That cannot fail, and cannot be undone.
  void finish() {
    if (phase_ == Phase::done) return;
    const auto timer = reporter_.mapping();
    for (const PlannedSegment& planned : plan_->segments())
      planned.segment->released_end = planned.end;
    for (std::size_t i = 0; i < tags_.size(); ++i) {
      const ArenaTag& tag = tags_[i];
      if (discards_released(tag, options_)) {
        tag.state->set_saved_contents(Contents::discard);
        tag.backups().drop_unkept_segments();
      }
      evict(tag, [&](auto visit) {
        for (SegmentBackup* segment : plan_->segments_of(i)) visit(*segment);
      });
    }
    device().quietly([&] { plan_->leave_remainders(); });
    phase_ = Phase::done;
    reporter_.report().released_bytes = resident_before_ - resident_bytes();
    if (hoarding_) hoarding_->run(plan_->segments(), reporter_.report());
  }

  /// After `finish`: throws if the driver has kept the memory. The tags stay paused.
  void check_that_memory_is_free() const {
    if (hoarding_) hoarding_->throw_if_kept();
  }

  /// After a failure: leaves each tag resident, or paused if it has lost memory.
  void roll_back() noexcept {
    reusable_ = nullptr;
    if (phase_ == Phase::starting || phase_ == Phase::done) return;
    reporter_.mute();
    if (phase_ == Phase::releasing) device().quietly([&] { saver_->finish(); });
    saver_.reset();
    for (const ArenaTag& tag : tags_) {
      if (try_to_keep_resident(tag)) {
        tag.state->mark_resident();
        tag.backups().drop_provisional();
      } else if (phase_ == Phase::releasing && tag.backups().are_current() &&
                 !discards_released(tag, options_)) {
        tag.backups().for_each_segment(
            [](SegmentBackup& segment) { segment.released_end = segment.region.size(); });
        evict(tag, [&](auto visit) { tag.backups().for_each_segment(visit); });
      } else {
        // What is not saved is still on the device. Another pause or a resume goes on from here.
        tag.backups().keep_provisional();
        tag.state->mark_paused();
        tag.state->mark_needs_clean_up();
      }
    }
  }

  /// The tags that have had their turn to run `before_unmap`.
  [[nodiscard]] std::span<const ArenaTag> notified_tags() const noexcept {
    return tags_.first(hooks_run_);
  }

 private:
  enum class Phase {
    starting,   ///< Nothing has changed.
    saving,     ///< The tags are quiesced, and still have all their memory.
    unmapping,  ///< Segments that are saved may have been unmapped, while others are not saved yet.
    releasing,  ///< Anything may have been unmapped, and a swap may have given back memory.
    done,
  };

  [[nodiscard]] const AnyDevice& device() const noexcept { return arena_.device(); }

  static void refuse_if_exported(const ArenaTag& tag) {
    const void* buffer = tag.memory.find_exported_buffer();
    if (buffer == nullptr) return;
    fail(Cause::invalid_state, "the buffer at " + format_address(buffer) + " in " +
                                   quoted_tag(tag.memory.name()) +
                                   " is exported, so pausing it would free nothing");
  }

  [[nodiscard]] std::size_t resident_bytes() const {
    std::size_t bytes = 0;
    for (const ArenaTag& tag : tags_) bytes += tag.memory.resident_bytes();
    return bytes;
  }

  void plan() {
    const auto timer = reporter_.scanning();
    for (const ArenaTag& tag : tags_) {
      if (!tag.backups().has_had_files()) continue;
      untie_what_may_have_changed(tag);
      secure_files(arena_.backup_context(), tag);
    }
    plan_.emplace(tags_, options_, limit_);
    for (const PlannedSegment& planned : plan_->segments()) planned.segment->files.mark_current();

    reporter_.report().kept_bytes += plan_->kept_bytes();
    if (limit_.bytes < resident_before_) {
      const std::size_t from_cache = resident_before_ - resident_bytes();
      plan_->limit_to(excess(limit_.bytes, from_cache), limit_.whole);
    }
    saver_.emplace(arena_, reporter_, *plan_);
  }

  /// In whole chunks. Empty if the segment has no more device memory to give back.
  [[nodiscard]] std::optional<std::size_t> end_of_next_window(const PlannedSegment& planned) const {
    const RegionImpl& region = planned.segment->region;
    if (planned.segment->released_end >= planned.end) return std::nullopt;
    const Range chunk = region.first_device_chunk({planned.segment->released_end, planned.end});
    if (chunk.empty()) return std::nullopt;
    const std::size_t window_end = chunk.begin + arena_.backup_context().window_size();
    return std::min(round_up(window_end, region.chunk_size()), planned.end);
  }

  /// Unmaps each segment once it is saved, for as long as others are being copied.
  void unmap_beside_copies() {
    // A shared chunk is read through a segment whose own backup may be complete.
    const auto has_shared = [](const ArenaTag& tag) { return tag.backups().has_shared_chunks(); };
    if (std::ranges::any_of(tags_, has_shared)) return;
    for (const bool waits : {false, true}) {
      for (const PlannedSegment& planned : plan_->segments()) {
        if (waits) saver_->finish_until(planned.number + 1, 0);
        if (saver_->is_finished()) return;
        if (!planned.segment->backup.is_current()) continue;
        const auto timer = reporter_.mapping();
        phase_ = std::max(phase_, Phase::unmapping);
        planned.segment->region.unmap({0, planned.end});
      }
    }
  }

  /// Finding the frames that still match their files takes a kernel. Without one, all are saved.
  void untie_what_may_have_changed(const ArenaTag& tag) const try {
    untie_changed_frames(arena_.backup_context(), tag);
  } catch (const Error& error) {
    if (!is_due_to_full_device(error, device())) throw;
    tag.backups().for_each_segment([](SegmentBackup& segment) {
      if (!segment.files.is_current()) segment.untie_if([](const FileFrame&) { return true; });
    });
  }

  /// For a tag that is saved up to each segment's `released_end`. Memory that cannot be unmapped
  /// now goes with the next call. `for_each_segment(visit)` goes through those that may have
  /// changed.
  template <class ForEachSegment>
  void evict(const ArenaTag& tag, ForEachSegment for_each_segment) noexcept {
    tag.state->mark_cleaned_up();
    for_each_segment([&](SegmentBackup& segment) {
      segment.backup.keep_provisional();
      if (!device().quietly([&] { segment.release_until(segment.released_end, reusable_); })) {
        tag.state->mark_needs_clean_up();
      }
    });
    if (tag.backups().has_shared_chunks()) tag.backups().keep_provisional();
    tag.state->mark_paused();
    if (tag.memory.resident_bytes() == 0) tag.state->mark_wholly_evicted();
    // If this fails the tag stays writable, and is saved again by the next pause.
    if (tag.options->contents == Contents::frozen)
      device().quietly([&] { tag.freeze_when_resumed(); });
  }

  /// Makes a tag whole on the device again, unless it has lost memory and is wholly saved.
  bool try_to_keep_resident(const ArenaTag& tag) noexcept {
    if (tag.state->is_paused()) return false;
    if (phase_ == Phase::saving) return true;
    if (tag.backups().are_current() && tag.backups().any_released()) return false;
    return device().quietly([&] {
      if (!tag.backups().any_released()) {
        // There is nothing to load, so this needs no stream, which a full device would refuse.
        return tag.backups().for_each_segment(
            [](SegmentBackup& segment) { segment.region.restore(segment.region.whole()); });
      }
      Arrivals unused;
      Restorer restorer{arena_.backup_context(), reporter_, unused};
      restorer.add(tag);
      restorer.plan({});
      restorer.allow_overflow();
      restorer.start_all(Restorer::MapWhen::first);
      restorer.finish();
    });
  }

  ArenaState& arena_;
  TagLock& lock_;
  Reporter& reporter_;
  const std::span<const ArenaTag> tags_;
  const PauseOptions& options_;
  const ReleaseLimit& limit_;
  Phase phase_ = Phase::starting;
  std::size_t hooks_run_ = 0;
  std::size_t resident_before_ = 0;
  std::optional<SavePlan> plan_;
  std::optional<PauseSaver> saver_;
  std::size_t next_to_release_ = 0;
  ReusableChunks* reusable_ = nullptr;
  std::optional<HoardingCheck> hoarding_;  // Only for a driver that may keep released memory.
};

}  // namespace vmm::detail
