#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/arena_hooks.hpp"
#include "vmm/detail/arena/backup_plan.hpp"
#include "vmm/detail/arena/release_plan.hpp"
#include "vmm/detail/backup/saver.hpp"
#include "vmm/pause_options.hpp"

namespace vmm::detail {

/// How much of its tags a pause gives back.
struct ReleaseLimit {
  std::size_t bytes = unlimited;            ///< Rounded up to whole chunks.
  Tags whole = std::vector<std::string>{};  ///< These go first, and whole.
};

/// `options`, with what the arena's hooks stand in for. It refers to `hooks`.
inline PauseOptions with_defaults(PauseOptions options, const ArenaHooks& hooks) {
  if (!options.find_unused && hooks.find_unused) options.find_unused = std::cref(hooks.find_unused);
  return options;
}

/// Whether a call discards a tag that an earlier one released in part with other contents. That
/// takes effect only once nothing more can fail.
inline bool discards_released(const ArenaTag& tag, const PauseOptions& options) noexcept {
  return tag.state->is_paused() && options.contents == Contents::discard &&
         tag.state->saved_contents() != Contents::discard;
}

/// Throws unless `options` can apply to `tags`.
inline void check_options(std::span<const ArenaTag> tags, const PauseOptions& options) {
  if (!options.contents) return;
  const Contents contents = *options.contents;
  if (contents == Contents::frozen) {
    fail(Cause::invalid_argument, "the contents for one call cannot be frozen: configure the tag");
  }
  const auto differs_from = [&](Contents other) {
    return is_kept(other) ? !is_kept(contents) : other != contents;
  };
  for (const ArenaTag& tag : tags) {
    const std::string name = quoted_tag(tag.memory.name());
    if (tag.options->contents == Contents::frozen && !is_kept(contents)) {
      fail(Cause::invalid_state, name + " is frozen, so its contents must be kept");
    }
    if (discards_released(tag, options)) continue;
    if (tag.state->is_paused() && differs_from(tag.state->saved_contents())) {
      fail(Cause::invalid_state, name + " has been released in part with other contents");
    }
  }
}

/// The `BackupPlan`s of some quiesced tags, in the order in which they are saved.
class SavePlan {
 public:
  enum class DeviceIs { idle, working };

  /// Of a tag that has a `ReleaseRemainder` it plans only enough for `limit`.
  SavePlan(std::span<const ArenaTag> tags, const PauseOptions& options,
           const ReleaseLimit& limit = {})
      : tags_(tags), remainders_(tags.size()) {
    const RangeMap<bool> unused = find_unused(options);
    plans_.reserve(tags.size());
    for (const ArenaTag& tag : tags) {
      if (!tag.state->is_paused()) {
        tag.state->set_saved_contents(options.contents.value_or(tag.options->contents));
        tag.state->end_views();
      }
      const Contents contents =
          discards_released(tag, options) ? Contents::discard : tag.state->saved_contents();
      std::optional<ReleaseRemainder>& remainder = remainders_[plans_.size()];
      std::optional<ReleaseRemainder> earlier = tag.state->take_remainder();
      // What is unused and what a file has can change without notice.
      const bool is_repeatable = limit.bytes < tag.memory.resident_bytes() &&
                                 !options.find_unused && !tag.backups().has_had_files() &&
                                 !discards_released(tag, options) &&
                                 !limit.whole.contains(tag.memory.name());
      if (is_repeatable) remainder = std::move(earlier);
      const BackupPlan& plan = plans_.emplace_back(
          tag, remainder ? views_of(remainder->take(limit.bytes)) : tag.memory.segments(), contents,
          unused);
      kept_bytes_ += remainder ? remainder->kept_bytes : plan.kept_bytes();
      if (is_repeatable && !remainder && !plan.has_aliases()) {
        remainder = ReleaseRemainder{.offers = {}, .kept_bytes = plan.kept_bytes()};
      }
      for (SegmentBackup* segment : plan.segments()) {
        segments_.push_back({segment, segment->region.size()});
      }
    }
  }

  [[nodiscard]] const std::vector<PlannedSegment>& segments() const noexcept { return segments_; }

  /// Those of the tag with that index.
  [[nodiscard]] const std::vector<SegmentBackup*>& segments_of(std::size_t tag) const noexcept {
    return plans_[tag].segments();
  }

  [[nodiscard]] std::size_t kept_bytes() const noexcept { return kept_bytes_; }

  /// After a release: leaves each tag what the next one can go on from.
  void leave_remainders() {
    for (std::size_t i = 0; i < plans_.size(); ++i) {
      std::optional<ReleaseRemainder>& remainder = remainders_[i];
      if (!remainder || tags_[i].state->needs_clean_up()) continue;
      for (SegmentBackup* segment : segments_of(i)) {
        remainder->offers.add(segment, *segment, segment->released_end);
      }
      tags_[i].state->set_remainder(std::move(*remainder));
    }
  }

  /// Has the segments give back only about `bytes`, rather than all. The tags in `whole` give back
  /// all, and that counts.
  void limit_to(std::size_t bytes, const Tags& whole) {
    std::size_t chosen = 0;
    PlannedSegment* planned = segments_.data();
    for (std::size_t i = 0; i < plans_.size(); ++i) {
      // A shared chunk goes only with its last alias, so a tag that has any is not divided.
      const bool is_whole = plans_[i].has_aliases() || whole.contains(tags_[i].memory.name());
      if (is_whole) chosen += tags_[i].memory.resident_bytes();
      for (const SegmentBackup* segment : plans_[i].segments()) {
        if (!is_whole) planned->end = segment->released_end;
        ++planned;
      }
    }
    ReleasePlan{segments_}.choose(excess(bytes, chosen));
  }

  template <class AnySaver>
  void add_to(AnySaver& saver, DeviceIs device) {
    PlannedSegment* planned = segments_.data();
    for (std::size_t i = 0; i < plans_.size(); ++i) {
      const TagOptions& options = *tags_[i].options;
      const bool may_change = device == DeviceIs::working && !tags_[i].state->is_frozen();
      // Shared chunks first, so that they are saved before any of their aliases is released.
      for (const BackupPlan::SharedChunk& chunk : plans_[i].shared_chunks()) {
        saver.add(*chunk.backup, {chunk.data, unlimited, may_change}, options);
      }
      for (SegmentBackup* segment : plans_[i].segments()) {
        planned->number =
            saver.add(segment->backup, {segment->region.data(), planned->end, may_change}, options);
        ++planned;
      }
    }
  }

 private:
  static std::vector<LockedTag::SegmentView> views_of(const std::vector<SegmentBackup*>& segments) {
    std::vector<LockedTag::SegmentView> views;
    views.reserve(segments.size());
    for (SegmentBackup* segment : segments)
      views.push_back({&segment->region, segment->is_growable});
    return views;
  }

  /// By address.
  [[nodiscard]] RangeMap<bool> find_unused(const PauseOptions& options) const {
    RangeMap<bool> unused;
    if (!options.find_unused || tags_.empty()) return unused;
    for (const ByteRange& range : options.find_unused()) {
      const std::size_t begin = address_of(range.data);
      check_within(begin, range.size, unlimited, "find_unused");
      unused.assign({begin, begin + range.size}, true);
    }
    return unused;
  }

  const std::span<const ArenaTag> tags_;
  std::vector<BackupPlan> plans_;
  std::vector<std::optional<ReleaseRemainder>> remainders_;  // For tags that are to be left one.
  std::size_t kept_bytes_ = 0;
  std::vector<PlannedSegment> segments_;
};

}  // namespace vmm::detail
