#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/arena/writable_alias.hpp"
#include "vmm/detail/backup/loader.hpp"
#include "vmm/detail/region/reusable_chunks.hpp"

namespace vmm::detail {

/// Puts memory behind some quiesced tags again, a window at a time, and has a `Loader` fill it.
///
/// After `add`, call `plan`, then either `start_all` or `map` and `start` for each window, and
/// `finish`.
class Restorer {
 public:
  /// `arrivals` must be closed before this is destroyed.
  Restorer(BackupContext& context, Reporter& reporter, Arrivals& arrivals)
      : context_(context), reporter_(reporter), loader_(context, reporter, arrivals) {}

  /// The tag must outlive this.
  void add(const ArenaTag& tag) {
    for (const LockedTag::SegmentView& view : tag.memory.segments()) {
      SegmentBackup& segment = tag.backups().of_segment(*view.region);
      const std::size_t first_step = steps_.size();
      for (const Range window : committed_windows(segment.region)) {
        steps_.push_back({&tag, &segment.region, window});
        add_sources(steps_.back(), segment);
      }
      if (view.is_growable && tag.backups().has_shared_chunks()) {
        add_shared_sources(tag, segment, std::span{steps_}.subspan(first_step));
      }
    }
  }

  /// Windows go in the order of the addresses in `first`, and then as they were added.
  void plan(const std::vector<Range>& first) {
    std::multimap<std::size_t, std::size_t> by_rank;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      by_rank.emplace(rank_of(steps_[i], first), std::size_t{i});
    }
    for (const auto& [rank, index] : by_rank) {
      const Step& step = steps_[index];
      order_.push_back(index);
      loader_.add({step.region->data(), step.window, step.sources, step.file_frames,
                   step.tag->options.get(), step.tag->memory.name()});
    }
    loader_.plan();
  }

  [[nodiscard]] std::size_t windows() const noexcept { return order_.size(); }

  void try_to_get_device_buffers(std::size_t keep_free) {
    const auto timer = reporter_.mapping();
    loader_.try_to_get_device_buffers(keep_free);
  }

  /// After `plan`, for a swap: windows get their memory from `reusable` where they can.
  void start_reusing_memory() {
    const RegionImpl* last = nullptr;
    for (const Step& step : steps_) {
      if (std::exchange(last, step.region) != step.region && may_reuse_memory(*step.tag)) {
        step.region->want_evicted_chunks(reusable_);
      }
    }
  }
  [[nodiscard]] ReusableChunks& reusable() noexcept { return reusable_; }

  /// From now on, what does not fit is offloaded in the tags that allow it.
  void allow_overflow() noexcept { allows_overflow_ = true; }

  /// Gives a window its memory. It can be tried again after `OutOfMemory`.
  void map(std::size_t window) {
    const auto timer = reporter_.mapping();
    Step& step = steps_[order_[window]];
    const std::vector<Range> created = restore(step);
    const std::optional<std::byte> value = fill_value(*step.tag);
    if (!value) return;
    for (const Range range : created) step.to_fill.push_back(range);
    for (const Range range : step.to_fill) {
      loader_.fill(writable_base(step, range) + range.begin, *value, range.size());
    }
  }

  /// Queues the copies into a window that is mapped. Windows that load are started in order.
  void start(std::size_t window) {
    const auto timer = reporter_.copying();
    const Step& step = steps_[order_[window]];
    loader_.start(window, step.loads() ? writable_base(step, step.window) : nullptr);
  }

  void finish() { loader_.finish(); }

  /// When windows get their memory. Mapping is slower beside copies, but still ahead of them.
  enum class MapWhen {
    first,         ///< So that the first windows can be used soonest.
    beside_loads,  ///< So that all is done soonest. Those with nothing to load go last.
  };

  void start_all(MapWhen when) {
    std::vector<std::size_t> rest;
    for (std::size_t window = 0; window < windows(); ++window) {
      if (when == MapWhen::beside_loads && steps_[order_[window]].loads()) {
        map(window);
        start(window);
      } else {
        rest.push_back(window);
      }
    }
    for (const std::size_t window : rest) map(window);
    for (const std::size_t window : rest) start(window);
  }

 private:
  struct Step {
    const ArenaTag* tag;
    RegionImpl* region;
    Range window;
    std::vector<Loader::Source> sources = {};
    std::span<const FileFrame> file_frames = {};
    /// Unkept bytes that never lost their memory; and new memory, which a second `map` would not
    /// see as new.
    std::vector<Range> to_fill = {};

    [[nodiscard]] Range range() const noexcept { return window; }
    [[nodiscard]] bool loads() const noexcept { return !sources.empty() || !file_frames.empty(); }
  };

  /// Only if all bytes that are in use are loaded, so that none is left over from another tag. A
  /// tag that may overflow must not hold on to room that the others need.
  static bool may_reuse_memory(const ArenaTag& tag) {
    return is_kept(tag.state->saved_contents()) && !tag.state->has_marks() &&
           !tag.options->overflow;
  }

  [[nodiscard]] std::vector<Range> restore(const Step& step) try {
    ReusableChunks* const reusable = may_reuse_memory(*step.tag) ? &reusable_ : nullptr;
    return step.tag->memory.with_room_from_cache(
        [&] { return step.region->restore(step.window, Target::device, reusable); });
  } catch (const OutOfMemory& error) {
    if (!allows_overflow_ || !step.tag->options->overflow || !is_device_shortage(error)) throw;
    return step.region->restore(step.window, Target::device_or_host);
  }

  [[nodiscard]] std::vector<Range> committed_windows(const RegionImpl& region) const {
    const std::size_t size = context_.window_size();
    std::vector<Range> windows;
    std::size_t end = 0;
    for (const Range committed : region.committed(region.whole())) {
      for (auto at = std::max(end, round_down(committed.begin, size)); at < committed.end;
           at = end) {
        end = std::min(at + size, region.size());
        windows.push_back({at, end});
      }
    }
    return windows;
  }

  /// Only what the device has lost is loaded.
  static void add_sources(Step& step, SegmentBackup& segment) {
    const Range lost = overlap(step.window, {0, segment.released_end});
    if (!lost.empty()) {
      BackupBlock* own = segment.backup.block_at(lost.begin);
      if (own != nullptr && !own->frames_in(lost).empty())
        step.sources.push_back({own, 0, lost.end});
      step.file_frames = segment.files.frames_in(lost);
    }
    const Range rest = overlap(step.window, {segment.released_end, unlimited});
    if (rest.empty() || segment.unkept.empty() || !step.tag->state->is_paused()) return;
    for (const Range committed : segment.region.committed(rest)) {
      for (const Range range : segment.unkept) {
        append(step.to_fill, overlap(range, overlap(committed, rest)));
      }
    }
  }

  /// Adds the blocks of the shared chunks that are loaded through this segment. Each is loaded
  /// once, through the first alias that has lost its memory.
  void add_shared_sources(const ArenaTag& tag, const SegmentBackup& segment,
                          std::span<Step> steps) {
    for (const RegionImpl::Chunk& chunk :
         segment.region.committed_chunks({0, segment.released_end})) {
      Backup* backup = tag.backups().find_shared_chunk(chunk.id);
      if (backup == nullptr || !shared_loaded_.emplace(address_of(backup), std::size_t{0}).second)
        continue;
      for (auto& [offset, block] : backup->blocks()) {
        const std::size_t begin = chunk.range.begin + offset;
        overlapping(steps, {begin, begin + 1})
            .front()
            .sources.push_back({&block, chunk.range.begin});
      }
    }
  }

  static std::size_t rank_of(const Step& step, const std::vector<Range>& first) {
    const std::size_t base = address_of(step.region->data());
    const Range addresses{base + step.window.begin, base + step.window.end};
    std::size_t rank = 0;
    while (rank < first.size() && overlap(addresses, first[rank]).empty()) ++rank;
    return rank;
  }

  /// What new memory is set to, if anything.
  static std::optional<std::byte> fill_value(const ArenaTag& tag) {
    const Contents contents = tag.state->saved_contents();
    if (contents == Contents::poison) return poison_byte;
    // An export shows every byte, so none may be left over from another user.
    if (contents == Contents::zero || tag.memory.properties().shareable) return std::byte{0};
    return std::nullopt;
  }

  /// An address of the segment's offset zero, from which `range` can be written.
  std::byte* writable_base(const Step& step, Range range) {
    if (!step.tag->state->is_frozen() && !step.region->is_read_only()) return step.region->data();
    return aliases_.try_emplace(step.region, context_.device(), *step.region)
        .first->second.map(range);
  }

  BackupContext& context_;
  Reporter& reporter_;
  bool allows_overflow_ = false;
  ReusableChunks reusable_;
  std::vector<Step> steps_;
  std::vector<std::size_t> order_;                    // Indices of `steps_`.
  std::map<std::size_t, std::size_t> shared_loaded_;  // Keyed by the address of the backup.
  std::map<const RegionImpl*, WritableAlias> aliases_;
  Loader loader_;  // After the aliases, since it waits for the copies through them.
};

}  // namespace vmm::detail
