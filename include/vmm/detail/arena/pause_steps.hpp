#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/backup_plan.hpp"
#include "vmm/detail/arena/restorer.hpp"
#include "vmm/detail/backup/saver.hpp"
#include "vmm/pause_options.hpp"

namespace vmm::detail {

/// The steps that pause some locked tags, and the rollback from each. `Operation` puts them in
/// order.
class PauseSteps {
 public:
  PauseSteps(ArenaState& arena, TagLock& lock, Reporter& reporter, std::span<const ArenaTag> tags,
             const PauseOptions& options)
      : arena_(arena), lock_(lock), reporter_(reporter), tags_(tags), options_(options) {}

  /// Runs the hooks, stops the tags from changing, and waits until no work uses them.
  void quiesce() {
    const auto timer = reporter_.waiting();
    for (const ArenaTag& tag : tags_) {
      if (!tag.state->is_paused() && tag.options->before_unmap) tag.options->before_unmap();
      ++hooks_run_;
    }
    lock_.quiesce(memory_of(tags_));
    phase_ = Phase::saving;
    for (const ArenaTag& tag : tags_) refuse_if_exported(tag);
    for (const ArenaTag& tag : tags_) {
      reporter_.report().released_bytes += tag.memory.resident_bytes();
      tag.memory.synchronize();
    }
  }

  /// Finds what has to be copied, and gets the storage for it.
  void scan() {
    if (traits_of(device()).may_hoard_reserved) free_before_ = device().memory_info().free;
    for (const ArenaTag& tag : tags_) {
      const auto timer = reporter_.mapping();
      tag.memory.release_cache();
    }
    plan();
    saver_->scan();
  }

  void start_saving() { saver_->start(); }

  /// For a swap: gives back one more window as soon as it is saved. Returns false once none is
  /// left.
  bool release_next_window() {
    if (phase_ == Phase::done) return false;
    for (; next_to_release_ < segments_.size(); ++next_to_release_) {
      const auto [segment, number] = segments_[next_to_release_];
      const RegionImpl& region = segment->region;
      const std::vector<Range> left = region.committed({segment->released_end, region.size()});
      if (left.empty()) continue;
      const std::size_t window_end = left.front().begin + arena_.backup_context().window_size();
      const std::size_t end = std::min(round_up(window_end, region.chunk_size()), region.size());
      saver_->finish_until(number, end);
      const auto timer = reporter_.mapping();
      phase_ = Phase::releasing;
      segment->release_until(end);
      return true;
    }
    finish();
    return true;
  }

  /// Saves the rest, and then gives back all memory.
  void finish() {
    if (phase_ == Phase::done) return;
    saver_->finish();
    const auto timer = reporter_.mapping();
    phase_ = Phase::releasing;
    // Unmapping can fail, and can be undone. Evicting cannot fail, and cannot be undone.
    for (const auto& [segment, number] : segments_) segment->region.unmap(segment->region.whole());
    for (const ArenaTag& tag : tags_) evict(tag);
    phase_ = Phase::done;
    if (free_before_) check_for_hoarding();
  }

  /// Instead of all the steps above: only gets the storage.
  void prepare() {
    lock_.quiesce(memory_of(tags_));
    phase_ = Phase::saving;
    plan();
    saver_->prepare();
    for (const ArenaTag& tag : tags_) keep_new_storage(tag);
  }

  /// After a failure: leaves each tag resident, or paused if it has lost memory.
  void roll_back() noexcept {
    if (phase_ == Phase::starting || phase_ == Phase::done) return;
    reporter_.mute();
    if (phase_ == Phase::releasing) device().quietly([&] { saver_->finish(); });
    saver_.reset();
    for (const ArenaTag& tag : tags_) {
      if (try_to_keep_resident(tag)) {
        tag.state->mark_resident();
        tag.backups().for_each_backup([](Backup& backup) { backup.drop_provisional(); });
      } else if (phase_ == Phase::releasing && tag.backups().are_current()) {
        evict(tag);
      } else {
        // What is not saved is still on the device. Another pause or a resume goes on from here.
        keep_new_storage(tag);
        tag.state->mark_paused();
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
    releasing,  ///< Something may have been unmapped.
    done,
  };

  struct PlannedSegment {
    SegmentBackup* segment;
    std::size_t number;  ///< In the saver's order.
  };

  [[nodiscard]] const AnyDevice& device() const noexcept { return arena_.device(); }

  static void refuse_if_exported(const ArenaTag& tag) {
    const void* buffer = tag.memory.find_exported_buffer();
    if (buffer == nullptr) return;
    fail(Cause::invalid_state, "the buffer at " + format_address(buffer) + " in " +
                                   quoted_tag(tag.memory.name()) +
                                   " is exported, so pausing it would free nothing");
  }

  /// By address.
  [[nodiscard]] RangeMap<bool> find_unused() const {
    RangeMap<bool> unused;
    if (!options_.find_unused || tags_.empty()) return unused;
    for (const ByteRange& range : options_.find_unused()) {
      const std::size_t begin = address_of(range.data);
      check_within(begin, range.size, unlimited, "find_unused");
      unused.assign({begin, begin + range.size}, true);
    }
    return unused;
  }

  void plan() {
    const auto timer = reporter_.scanning();
    const RangeMap<bool> unused = find_unused();
    saver_.emplace(arena_.backup_context(), reporter_);
    for (const ArenaTag& tag : tags_) {
      const BackupPlan plan{tag, unused};
      reporter_.report().kept_bytes += plan.kept_bytes();
      // Shared chunks first, so that they are saved before any of their aliases is released.
      for (const BackupPlan::SharedChunk& chunk : plan.shared_chunks()) {
        saver_->add(*chunk.backup, chunk.data, *tag.options);
      }
      for (SegmentBackup* segment : plan.segments()) {
        segments_.push_back(
            {segment, saver_->add(segment->backup, segment->region.data(), *tag.options)});
      }
    }
  }

  static void keep_new_storage(const ArenaTag& tag) noexcept {
    tag.backups().for_each_backup([](Backup& backup) { backup.keep_provisional(); });
  }

  /// For a tag that is wholly saved. Memory that cannot be unmapped now goes with the next call.
  void evict(const ArenaTag& tag) noexcept {
    tag.backups().for_each_segment([&](SegmentBackup& segment) {
      segment.released_end = segment.region.size();
      device().quietly([&] { segment.release_until(segment.released_end); });
    });
    keep_new_storage(tag);
    tag.state->mark_paused();
    // If this fails the tag stays writable, and is saved again by the next pause.
    if (tag.options->contents == Contents::frozen) device().quietly([&] { tag.freeze(); });
  }

  /// Makes a tag whole on the device again, unless it has lost memory and is wholly saved.
  bool try_to_keep_resident(const ArenaTag& tag) noexcept {
    if (tag.state->is_paused()) return false;
    if (phase_ == Phase::saving) return true;
    if (tag.backups().are_current() && tag.backups().any_released()) return false;
    return device().quietly([&] {
      Arrivals unused;
      Restorer restorer{arena_.backup_context(), reporter_, unused};
      restorer.add(tag);
      restorer.plan({});
      restorer.run();
    });
  }

  /// The released bytes that the device's free memory has not risen by. Others allocate too, so a
  /// shortfall counts only if it is more than half.
  [[nodiscard]] std::size_t measure_hoarding() const noexcept {
    const Report& report = reporter_.report();
    std::size_t free = unlimited;  // The pause is done, so a query that fails must not fail it.
    device().quietly([&] { free = device().memory_info().free; });
    const std::size_t expected =
        excess(*free_before_ + report.released_bytes, report.restored_bytes);
    const std::size_t shortfall = excess(expected, free);
    return shortfall > report.released_bytes / 2 ? std::min(shortfall, report.released_bytes) : 0;
  }

  void check_for_hoarding() noexcept {
    std::size_t& hoarded = reporter_.report().hoarded_bytes;
    hoarded = measure_hoarding();
    if (hoarded == 0 || !arena_.options().renew_addresses) return;
    // A lost address does not undo the pause either. It fails a resume, if it is still taken then.
    for (const PlannedSegment& planned : segments_) {
      device().quietly([&] { planned.segment->region.renew_addresses(); });
    }
    hoarded = measure_hoarding();
  }

  ArenaState& arena_;
  TagLock& lock_;
  Reporter& reporter_;
  const std::span<const ArenaTag> tags_;
  const PauseOptions& options_;
  Phase phase_ = Phase::starting;
  std::size_t hooks_run_ = 0;
  std::optional<Saver> saver_;
  std::vector<PlannedSegment> segments_;
  std::size_t next_to_release_ = 0;
  std::optional<std::size_t> free_before_;  // Only for a driver that may keep released memory.
};

}  // namespace vmm::detail
