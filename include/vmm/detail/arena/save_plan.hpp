#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "vmm/arena_hooks.hpp"
#include "vmm/detail/arena/backup_plan.hpp"
#include "vmm/detail/arena/release_plan.hpp"
#include "vmm/detail/backup/saver.hpp"
#include "vmm/pause_options.hpp"

namespace vmm::detail {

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

  SavePlan(std::span<const ArenaTag> tags, const PauseOptions& options) : tags_(tags) {
    const RangeMap<bool> unused = find_unused(options);
    plans_.reserve(tags.size());
    for (const ArenaTag& tag : tags) {
      if (!tag.state->is_paused()) {
        tag.state->set_saved_contents(options.contents.value_or(tag.options->contents));
        tag.state->end_views();
      }
      const Contents contents =
          discards_released(tag, options) ? Contents::discard : tag.state->saved_contents();
      const BackupPlan& plan = plans_.emplace_back(tag, contents, unused);
      for (SegmentBackup* segment : plan.segments()) {
        segments_.push_back({segment, segment->region.size()});
      }
    }
  }

  [[nodiscard]] const std::vector<PlannedSegment>& segments() const noexcept { return segments_; }

  [[nodiscard]] std::size_t kept_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const BackupPlan& plan : plans_) bytes += plan.kept_bytes();
    return bytes;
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
  std::vector<PlannedSegment> segments_;
};

}  // namespace vmm::detail
