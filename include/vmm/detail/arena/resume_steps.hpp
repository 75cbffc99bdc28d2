#pragma once

#include <algorithm>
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
#include "vmm/detail/region/margin.hpp"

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
    for (const ArenaTag& tag : tags_) clean_up(tag);
    evicted_bytes_ = sum(&LockedTag::evicted_bytes);
    offloaded_bytes_ = sum(&LockedTag::offloaded_bytes);
    // Tags that may overflow go last, so that they take no room that the others need.
    for (const bool is_last : {false, true}) {
      for (const ArenaTag& tag : tags_) {
        if (may_overflow(tag) == is_last) restorer_->add(tag);
      }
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

  /// After `plan`, for a swap: where the other side is to offer its memory. It may be null, and
  /// lasts until `finish` or `roll_back`.
  [[nodiscard]] ReusableChunks* start_reusing_memory() {
    if (may_hoard()) return nullptr;
    restorer_->start_reusing_memory();
    return &restorer_->reusable();
  }

  /// Maps everything, and starts loading. What cannot fit is refused before any memory is taken.
  void start_loading(Restorer::MapWhen when) {
    std::vector<LockedTag> must_fit;
    for (const ArenaTag& tag : tags_) {
      if (!may_overflow(tag)) must_fit.push_back(tag.memory);
    }
    if (evicted_bytes_ != 0) {
      const auto timer = reporter_.mapping();
      lock_.check_room_to_restore(must_fit);
    }
    try_to_get_device_buffers();
    restorer_->allow_overflow();
    restorer_->start_all(must_fit.size() == tags_.size() ? when : Restorer::MapWhen::first);
    report_restored_bytes();
  }

  /// For a swap: maps and starts loading a window at a time. Where one does not fit it calls
  /// `make_room`, until that returns false. Only then does a tag overflow.
  template <class MakeRoom>
  void start_loading_in_turn(MakeRoom make_room) {
    if (!may_hoard()) try_to_get_device_buffers();
    bool can_make_room = true;
    for (std::size_t window = 0; window < restorer_->windows();) {
      try {
        restorer_->map(window);
      } catch (const OutOfMemory& error) {
        if (!is_device_shortage(error) || !can_make_room) throw;
        // Memory that is kept for later windows must not hold up this one for long.
        const std::size_t most_kept = 16 * arena_.backup_context().window_size();
        if (restorer_->reusable().release_one_if_over(most_kept)) continue;
        report_restored_bytes();
        can_make_room = make_room();
        if (!can_make_room && std::ranges::none_of(tags_, may_overflow)) throw;
        if (!can_make_room) restorer_->allow_overflow();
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
      if (!tag.retains_backups()) tag.backups().discard(Backup::Unpinning::gradual);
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
    if (needs_clean_up && tag.memory.physical_bytes() != 0) {
      tag.memory.synchronize();
      tag.backups().for_each_segment(
          [](SegmentBackup& segment) { segment.release_until(segment.released_end); });
    }
    tag.backups().for_each_segment(
        [&](SegmentBackup& segment) { tag.memory.reapply_access(segment.region); });
  }

  /// Before any memory is mapped. They never take room that the tags need.
  void try_to_get_device_buffers() {
    std::size_t margin = std::min(arena_.allocator()->margin(), largest_size);
    if (std::ranges::any_of(tags_, may_overflow)) {
      margin = std::max(margin, overflow_headroom(arena_.device()));
    }
    restorer_->try_to_get_device_buffers(evicted_bytes_ - restorer_->reusable().kept_bytes() +
                                         margin);
  }

  /// On such a device a swap checks what its other side has freed. That check would take device
  /// buffers and reusable chunks for memory that the driver has kept.
  [[nodiscard]] bool may_hoard() const { return traits_of(arena_.device()).may_hoard_reserved; }

  static bool may_overflow(const ArenaTag& tag) noexcept { return tag.options->overflow; }

  [[nodiscard]] std::size_t sum(std::size_t (LockedTag::*counter)() const) const {
    std::size_t bytes = 0;
    for (const ArenaTag& tag : tags_) bytes += (tag.memory.*counter)();
    return bytes;
  }

  void report_restored_bytes() {
    Report& report = reporter_.report();
    report.offloaded_bytes = excess(sum(&LockedTag::offloaded_bytes), offloaded_bytes_);
    report.restored_bytes =
        excess(evicted_bytes_, sum(&LockedTag::evicted_bytes) + report.offloaded_bytes);
  }

  ArenaState& arena_;
  TagLock& lock_;
  Reporter& reporter_;
  Arrivals& arrivals_;
  const std::span<const ArenaTag> tags_;
  std::optional<Restorer> restorer_;
  // Both as they were before any memory was taken.
  std::size_t evicted_bytes_ = 0;
  std::size_t offloaded_bytes_ = 0;
  bool planned_ = false;
};

}  // namespace vmm::detail
