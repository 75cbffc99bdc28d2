#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "vmm/detail/allocator/tag_extension.hpp"
#include "vmm/detail/arena/lease_flag.hpp"
#include "vmm/detail/arena/release_plan.hpp"
#include "vmm/detail/arena/tag_backups.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/mark.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// Whether bytes with no mark are saved.
inline bool is_kept(Contents contents) noexcept {
  return contents == Contents::keep || contents == Contents::frozen;
}

/// Whether bytes that are not saved come back with a known value.
inline bool is_filled(Contents contents) noexcept {
  return contents == Contents::zero || contents == Contents::poison;
}

/// Whether a tag is paused or frozen, and its marks and backups.
///
/// Any thread may call the first group of functions. The rest are for the thread that has quiesced
/// the tag, or, while it is not quiesced, for one that holds the allocator's lock.
class TagState final : public TagExtension {
 public:
  explicit TagState(std::shared_ptr<BackupContext> context) : backups_(std::move(context)) {}

  [[nodiscard]] bool is_paused() const noexcept { return paused_; }
  /// Whether it is mapped read-only, or will be when it is resumed.
  [[nodiscard]] bool is_frozen() const noexcept { return frozen_; }
  /// Whether a resume has yet to run the arena's `after_change`, although the tag may be resident.
  [[nodiscard]] bool awaits_hook() const noexcept { return awaits_hook_; }
  /// `TagOptions::overflow`, for a caller that can take no lock.
  [[nodiscard]] bool may_overflow() const noexcept { return may_overflow_; }
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_; }
  [[nodiscard]] std::size_t saved_bytes() const noexcept { return backups_.usage().saved_bytes; }
  /// At least what `shrink_cache` could drop.
  [[nodiscard]] std::size_t cache_size() const noexcept {
    return has_device_memory_ ? backups_.usage().host_bytes.load() : 0;
  }
  [[nodiscard]] LeaseFlag& lease_flag() noexcept { return lease_flag_; }
  /// A streamer writes to its slots, so a tag that has one is never frozen.
  [[nodiscard]] bool is_streamed() const noexcept { return streamers_ != 0; }
  void add_streamer() noexcept { ++streamers_; }
  void remove_streamer() noexcept { --streamers_; }
  [[nodiscard]] Access access() const noexcept override {
    return paused_ ? Access::none : frozen_ ? Access::read : Access::read_write;
  }
  [[nodiscard]] const char* state_name() const noexcept override {
    return paused_ ? "paused" : frozen_ ? "frozen" : "resident";
  }
  void add_counters(Stats& stats) const noexcept override {
    stats.backup_bytes = backups_.usage().host_bytes + backups_.rescue_usage()->host_bytes;
    stats.disk_bytes = backups_.usage().disk_bytes + backups_.rescue_usage()->disk_bytes;
  }

  // The changes of state.

  void mark_paused() noexcept { paused_ = true; }
  /// For a tag that has all of its contents, but is not all mapped. A resume maps them.
  void mark_paused_with_nothing_saved(Contents contents) noexcept {
    backups_.for_each_segment([](SegmentBackup& segment) { segment.unkept.clear(); });
    saved_contents_ = contents;
    mark_paused();
    mark_needs_clean_up();
  }
  /// For a paused tag of which a release has left nothing.
  void mark_wholly_evicted() noexcept { has_device_memory_ = false; }

  void begin_awaiting_hook() noexcept { awaits_hook_ = true; }
  void end_awaiting_hook() noexcept { awaits_hook_ = false; }

  /// Whether a failed call may have left the paused tag with memory that it should have given back,
  /// or with work running on its memory.
  [[nodiscard]] bool needs_clean_up() const noexcept { return needs_clean_up_; }
  void mark_needs_clean_up() noexcept {
    needs_clean_up_ = true;
    remainder_.reset();
  }
  void mark_cleaned_up() noexcept { needs_clean_up_ = false; }

  /// For when the contents are all on the device.
  void mark_resident() noexcept {
    if (paused_ || backups_.any_released()) ++generation_;
    backups_.for_each_segment([](SegmentBackup& segment) {
      segment.released_end = 0;
      segment.left_on_host.clear();
      segment.files.drop_holds();
    });
    // A frozen tag's backups stay current, unless it was frozen while paused with its contents
    // discarded: those backups lack bytes that it must keep from now on.
    if (!frozen_ || !is_kept(saved_contents_)) backups_.mark_outdated();
    is_viewed_while_paused_ = false;
    has_device_memory_ = true;
    remainder_.reset();
    paused_ = false;
  }

  /// For a resident tag of which some chunks have moved.
  void mark_relocated(Location to) noexcept {
    ++generation_;
    // Blocks that are current leave out what was offloaded when they were saved.
    if (to == Location::device) backups_.mark_outdated();
  }

  void set_overflow(bool may_overflow) noexcept { may_overflow_ = may_overflow; }

  void mark_frozen() noexcept { frozen_ = true; }

  void mark_unfrozen() noexcept {
    if (!paused_) backups_.mark_outdated();
    frozen_ = false;
  }

  // What is saved.

  [[nodiscard]] TagBackups& backups() noexcept { return backups_; }

  /// What the options said when the backups were planned. They can change before the resume.
  [[nodiscard]] Contents saved_contents() const noexcept { return saved_contents_; }
  void set_saved_contents(Contents contents) noexcept { saved_contents_ = contents; }

  /// Whatever changes the blocks or segments of the paused tag in another way ends its remainder.
  [[nodiscard]] std::optional<ReleaseRemainder> take_remainder() noexcept {
    return std::exchange(remainder_, std::nullopt);
  }
  void set_remainder(ReleaseRemainder remainder) noexcept { remainder_ = std::move(remainder); }

  /// Whether a user may have a view of the retained backup, which therefore must not give way.
  [[nodiscard]] bool is_viewed() const noexcept { return is_viewed_; }
  void mark_viewed() noexcept { is_viewed_ = true; }
  /// For a view that ends with the next resume.
  void mark_viewed_while_paused() noexcept { is_viewed_while_paused_ = true; }
  void end_views() noexcept { is_viewed_ = false; }

  /// Drops about `bytes` of the host memory that holds only what the device has too, and returns
  /// how much it has dropped.
  std::size_t shrink_cache(std::size_t bytes) noexcept {
    if (is_viewed_ || (paused_ && needs_clean_up_)) return 0;
    std::size_t dropped = 0;
    const auto drop_from = [&](Backup& backup, std::size_t offset) {
      dropped += backup.drop_host_blocks(excess(bytes, dropped), offset);
    };
    if (!paused_) {
      backups_.for_each_backup([&](Backup& backup) { drop_from(backup, 0); });
    } else if (!is_viewed_while_paused_) {
      backups_.for_each_segment(
          [&](SegmentBackup& segment) { drop_from(segment.backup, segment.released_end); });
    }
    if (dropped != 0) remainder_.reset();
    return dropped;
  }

  [[nodiscard]] bool has_marks() const noexcept { return !marks_.empty(); }
  /// By offsets in the buffer at that address; null if it was never marked.
  [[nodiscard]] const RangeMap<Mark>* marks_of(std::uintptr_t buffer) const noexcept {
    const auto found = marks_.find(buffer);
    return found != marks_.end() ? &found->second : nullptr;
  }
  void mark(std::uintptr_t buffer, Range range, Mark mark) { marks_[buffer].assign(range, mark); }

  /// For a buffer that has `segment` to itself, and is about to come from the tag of `from`. It
  /// copies the marks and the ties to files. `forget_segment` undoes it, also after a failure.
  void copy_segment(RegionImpl& segment, TagState& from) {
    const std::uintptr_t buffer = address_of(segment.data());
    if (const RangeMap<Mark>* marks = from.marks_of(buffer)) marks_.emplace(buffer, *marks);
    const SegmentBackup* backup = from.backups_.find_segment(segment.data());
    if (backup == nullptr || backup->files.frames().empty()) return;
    backups_.tie(segment, {backup->files.frames().begin(), backup->files.frames().end()});
  }
  void forget_segment(const RegionImpl& segment) noexcept {
    marks_.erase(address_of(segment.data()));
    backups_.remove_segment(segment.data());
  }

  // What the allocator asks and reports.

  [[nodiscard]] bool is_idle() const noexcept override { return paused_ && !needs_clean_up_; }

  void on_buffer_freed(const std::byte* segment, Range range) noexcept override {
    if (!marks_.empty()) marks_.erase(address_of(segment) + range.begin);
    forget(segment, range);
  }
  void on_decommitted(const std::byte* segment, Range range) noexcept override {
    forget(segment, range);
    backups_.remove_decommitted_chunks();
  }
  void on_segment_removed(const std::byte* segment) noexcept override {
    remainder_.reset();
    backups_.remove_segment(segment);
    backups_.remove_decommitted_chunks();
  }

 private:
  void forget(const std::byte* data, Range range) noexcept {
    remainder_.reset();
    // A writable tag's blocks are only a cache. Addresses that are freed twice count twice there,
    // so a block can go while it has live bytes, which a view must not see.
    const bool has_cache = backups_.usage().host_bytes + backups_.usage().disk_bytes != 0;
    const bool drops_blocks = paused_ || frozen_ || (has_cache && !is_viewed_);
    if (!drops_blocks && !backups_.has_had_files()) return;
    SegmentBackup* segment = backups_.find_segment(data);
    if (segment == nullptr) return;
    if (drops_blocks) segment->backup.forget(range);
    segment->files.forget(range);
  }

  std::atomic<bool> paused_{false};
  std::atomic<bool> frozen_{false};
  std::atomic<bool> has_device_memory_{true};
  std::atomic<bool> may_overflow_{false};
  std::atomic<bool> awaits_hook_{false};
  std::atomic<std::uint64_t> generation_{0};
  std::atomic<int> streamers_{0};
  LeaseFlag lease_flag_;
  Contents saved_contents_ = Contents::keep;
  bool needs_clean_up_ = false;
  bool is_viewed_ = false;
  bool is_viewed_while_paused_ = false;
  std::map<std::uintptr_t, RangeMap<Mark>> marks_;
  TagBackups backups_;
  std::optional<ReleaseRemainder> remainder_;
};

}  // namespace vmm::detail
