#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/pinned_buffer.hpp"
#include "vmm/detail/backup/tier.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/codec/codecs.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::detail {

/// What a backup remembers of one `Frame`.
struct FrameRecord {
  std::size_t offset = 0;  ///< In the memory that the backup is of.
  std::uint32_t size = 0;
  std::uint32_t live_bytes = 0;     ///< Those not freed since. At zero, the page may be gone.
  std::uint32_t stored_offset = 0;  ///< In the block's extent.
  std::uint32_t stored_size = 0;
  bool needs_copy = true;  ///< In the save that is under way.
  std::uint64_t pattern = 0;
  Digest digest = {};

  [[nodiscard]] Range range() const noexcept { return {offset, offset + size}; }
  [[nodiscard]] bool is_live() const noexcept { return live_bytes != 0; }

  /// `extent` is where the block's stored bytes are; null for a kernel that only reads `data`.
  [[nodiscard]] Frame to_frame(std::byte* data, std::byte* extent) const noexcept {
    std::byte* stored = extent != nullptr && stored_size != 0 ? extent + stored_offset : nullptr;
    return {data, stored, size, stored_size, pattern, {}};
  }
};

/// The kept bytes of one window: the unit in which backups are stored and moved.
///
///     unsaved --mark_saved--> current --mark_outdated--> outdated --plan--> unsaved
class BackupBlock {
 public:
  /// In order, and back to back in the extent.
  [[nodiscard]] std::span<FrameRecord> frames() noexcept { return frames_; }
  [[nodiscard]] std::span<FrameRecord> frames_in(Range range) noexcept {
    return overlapping(frames(), range);
  }

  [[nodiscard]] CodecId codec() const noexcept { return codec_; }
  [[nodiscard]] bool is_plain() const noexcept { return codec_ == CodecId::plain; }
  [[nodiscard]] std::size_t stored_size() const noexcept { return stored_size_; }
  [[nodiscard]] std::size_t plain_size() const noexcept {
    std::size_t size = 0;
    for (const FrameRecord& frame : frames_) size += frame.size;
    return size;
  }

  /// Null if nothing needs storing, as when every frame repeats a pattern.
  [[nodiscard]] Extent* extent() const noexcept { return extent_.get(); }
  /// Null unless the device can copy to the extent directly.
  [[nodiscard]] PinnedBuffer* buffer() const noexcept {
    return extent_ ? extent_->buffer() : nullptr;
  }
  [[nodiscard]] bool needs_staging() const noexcept { return extent_ && buffer() == nullptr; }
  [[nodiscard]] bool needs_pinning() const noexcept {
    return buffer() != nullptr && !buffer()->is_ready();
  }

  /// It holds what the buffers hold, so a pause need not copy it.
  [[nodiscard]] bool is_current() const noexcept { return state_ == State::current; }
  /// It holds what the buffers held at the last pause.
  [[nodiscard]] bool is_saved() const noexcept { return state_ != State::unsaved; }
  /// The frames' digests describe what is stored.
  [[nodiscard]] bool has_digests() const noexcept { return has_digests_; }

  /// It was saved while the device could write, so the next pause compares its digests.
  [[nodiscard]] bool is_saved_ahead() const noexcept { return has_digests_ && is_saved_ahead_; }

  /// The size of a new extent for it. An encoded size drifts as the data changes, so some room to
  /// grow saves pinning again. A block that has outgrown its extent is likely to go on growing, and
  /// gets more room. So call this before the old extent is dropped.
  [[nodiscard]] std::size_t new_extent_size() const noexcept {
    const bool has_grown = extent_ && extent_->size() < stored_size_;
    const std::size_t room = is_plain() ? 0 : stored_size_ / (has_grown ? 32 : 100);
    return round_up(stored_size_ + room, system_page_size());
  }

  /// Whether its extent is allowed, holds it, and wastes under 2%, or 5% if it is encoded. Either
  /// way that is under 2% more than the bytes that it keeps.
  [[nodiscard]] bool has_suitable_extent(const TagOptions& options) const noexcept {
    if (stored_size_ == 0 || !extent_) return stored_size_ == 0 && !extent_;
    if (buffer() != nullptr && buffer()->is_pinning_postponed()) return false;
    const std::size_t size = extent_->size();
    const std::size_t allowed_waste = stored_size_ / (is_plain() ? 50 : 20);
    return !needs_pinning() && extent_->is_allowed_by(options) && size >= stored_size_ &&
           size <= round_up(stored_size_ + allowed_waste, system_page_size());
  }

  /// Chooses the codec, and places the frames. Unless `measured_with` is `plain`, that codec has
  /// set their `stored_size`. It must save a 32nd to be worth its kernels.
  void lay_out(CodecId measured_with) noexcept {
    const std::size_t plain = plain_size();
    std::size_t encoded = 0;
    for (const FrameRecord& frame : frames_) encoded += frame.stored_size;
    codec_ = encoded < plain - plain / 32 ? measured_with : CodecId::plain;
    stored_size_ = 0;
    for (FrameRecord& frame : frames_) {
      if (is_plain()) frame.stored_size = frame.size;
      frame.stored_offset = static_cast<std::uint32_t>(stored_size_);
      stored_size_ += frame.stored_size;
    }
  }

  /// Before the extent or the frames' digests are overwritten.
  void begin_saving() noexcept { has_digests_ = false; }

  enum class Digests { absent, present };
  /// The extent holds the device's bytes, as `options` asked.
  void mark_saved(const TagOptions& options, Digests digests) {
    state_ = State::current;
    has_digests_ = digests == Digests::present;
    is_saved_ahead_ = false;
    selected_codec_ = select_codec(options);
  }

  /// The digests describe the extent, whose bytes the device may never have held all at once.
  void mark_saved_ahead(const TagOptions& options) {
    mark_saved(options, Digests::present);
    state_ = State::unsaved;
    is_saved_ahead_ = true;
  }

 private:
  friend class Backup;  // Which makes the remaining changes, and counts the extents.

  enum class State { unsaved, current, outdated };

  /// Whether a save with `options` would store it in the same place and form.
  [[nodiscard]] bool was_saved_as(const TagOptions& options) const {
    return (!extent_ || extent_->is_allowed_by(options)) &&
           selected_codec_ == select_codec(options) && (has_digests_ || !options.verify);
  }

  /// It keeps its extent, and its digests if the frames are the same.
  void plan(std::vector<FrameRecord> frames) noexcept {
    state_ = State::unsaved;
    bool is_same = frames.size() == frames_.size();
    for (std::size_t i = 0; is_same && i < frames.size(); ++i) {
      is_same = frames[i].range() == frames_[i].range();
    }
    if (is_same) {
      for (FrameRecord& frame : frames_) frame.live_bytes = frame.size;
    } else {
      frames_ = std::move(frames);
      has_digests_ = false;
    }
  }

  void mark_outdated() noexcept {
    if (is_current()) state_ = State::outdated;
  }

  std::vector<FrameRecord> frames_;
  std::unique_ptr<Extent> extent_;
  std::size_t stored_size_ = 0;
  CodecId codec_ = CodecId::plain;
  CodecId selected_codec_ = CodecId::plain;  // Differs from `codec_` where that would not pay.
  State state_ = State::unsaved;
  bool has_digests_ = false;
  bool is_saved_ahead_ = false;
  bool is_provisional_ = false;  // It is dropped if the call that got its extent fails.
};

}  // namespace vmm::detail
