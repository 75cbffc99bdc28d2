#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/backup/source_files.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/codec/frame.hpp"

namespace vmm::detail {

/// A frame that was loaded from a file, and is tied to it.
struct FileFrame {
  std::size_t offset = 0;  ///< In the memory that the backup is of.
  std::size_t size = 0;
  std::shared_ptr<const SourceFile> file;
  std::uint64_t file_offset = 0;
  Digest digest = {};  ///< Of what was loaded.
  /// Set while the device may lack the bytes, if a writer could come for the file.
  std::shared_ptr<const FileHold> hold = {};

  [[nodiscard]] Range range() const noexcept { return {offset, offset + size}; }
  [[nodiscard]] Range range_in_file() const noexcept { return {file_offset, file_offset + size}; }

  /// `to` can go on into the frames that follow in the file, if they have the same hold.
  void read(std::span<std::byte> to) const { file->read(hold.get(), file_offset, to); }

  [[noreturn]] void fail_changed() const {
    fail(Cause::damaged, (hold && !hold->is_reliable() ? hold->why_lost() + ": " : "") +
                             file->name() + " has changed since it was loaded, in the " +
                             format_size(size) + " at offset " + std::to_string(file_offset));
  }
};

using FramesByFile = std::map<const SourceFile*, std::vector<FileFrame*>>;

/// A hold on the parts of their file that some frames have.
inline std::shared_ptr<FileHold> make_hold(const std::vector<FileFrame*>& frames,
                                           const RescueTarget& target) {
  std::vector<Range> runs;
  for (const FileFrame* frame : frames) append(runs, frame->range_in_file());
  std::ranges::sort(runs, {}, &Range::begin);
  std::vector<Range> ranges;
  for (const Range run : runs) {
    append(ranges, overlap(run, {ranges.empty() ? 0 : ranges.back().end, unlimited}));
  }
  return make_destroyed_unlocked<FileHold>(std::move(ranges), target);
}

/// Gives holds to the frames of leased files: one for each file that is still intact.
class FrameHolder {
 public:
  /// They must stay where they are until `hold`.
  void add(std::span<FileFrame> frames) {
    for (FileFrame& frame : frames) {
      if (frame.hold || frame.file->protection() != SourceFile::Protection::lease) continue;
      frames_[frame.file.get()].push_back(&frame);
    }
  }

  void hold(const RescueTarget& target) const {
    for (const auto& [file, frames] : frames_) {
      const std::shared_ptr<FileHold> hold = make_hold(frames, target);
      if (!file->try_add_hold(hold)) continue;
      for (FileFrame* frame : frames) frame->hold = hold;
    }
  }

 private:
  FramesByFile frames_;
};

/// The frames of some consecutive device memory that files back. Like a `Backup`, it knows offsets
/// only, and is not thread-safe.
class FileBackup {
 public:
  /// In order.
  [[nodiscard]] std::span<const FileFrame> frames_in(Range range) const noexcept {
    return overlapping(frames(), range);
  }
  [[nodiscard]] std::span<const FileFrame> frames() const noexcept {
    remove_forgotten();
    return frames_;
  }
  [[nodiscard]] std::span<FileFrame> frames_to_hold() noexcept {
    remove_forgotten();
    return frames_;
  }

  /// For when the device has all the bytes again.
  void drop_holds() noexcept {
    for (FileFrame& frame : frames_) frame.hold.reset();
  }

  /// As `frames_in`, with neighbours joined.
  [[nodiscard]] std::vector<Range> ranges_in(Range range) const {
    std::vector<Range> ranges;
    for (const FileFrame& frame : frames_in(range)) append(ranges, frame.range());
    return ranges;
  }

  /// Whether each frame is known to hold what was loaded.
  [[nodiscard]] bool is_current() const noexcept { return is_current_ || frames().empty(); }
  void mark_current() noexcept { is_current_ = true; }
  void mark_outdated() noexcept { is_current_ = false; }

  /// Adds frames that are in order, in place of any that they overlap. If it throws, nothing has
  /// changed.
  void tie(const std::vector<FileFrame>& added) {
    if (added.empty()) return;
    const Range hull{added.front().offset, added.back().range().end};
    const std::span<const FileFrame> old = overlapping(std::span{frames_}, hull);
    std::vector<FileFrame> merged;
    auto next = added.begin();
    for (const FileFrame& frame : old) {
      if (!overlapping(std::span{added}, frame.range()).empty()) continue;
      for (; next->offset < frame.offset; ++next) merged.push_back(*next);
      merged.push_back(frame);
    }
    for (; next != added.end(); ++next) merged.push_back(*next);

    const auto first = old.data() - frames_.data();
    const auto last = first + std::ssize(old);
    frames_.insert(frames_.begin() + last, merged.begin(), merged.end());
    frames_.erase(frames_.begin() + first, frames_.begin() + last);
    is_current_ = false;
  }

  /// Removes the frames that `test` accepts, which sees each in order. Returns whether there was
  /// any.
  template <class Test>
  bool untie_if(Test test) noexcept {
    remove_forgotten();
    std::size_t count = 0;
    for (FileFrame& frame : frames_) {
      if (test(std::as_const(frame))) continue;
      if (&frames_[count] != &frame) frames_[count] = std::move(frame);
      ++count;
    }
    const bool any = count != frames_.size();
    frames_.erase(frames_.begin() + static_cast<std::ptrdiff_t>(count), frames_.end());
    return any;
  }

  /// For bytes that were freed or decommitted. No frame lies partly in those.
  void forget(Range range) noexcept {
    for (FileFrame& frame : overlapping(std::span{frames_}, range)) {
      frame.hold.reset();
      frame.file.reset();
      has_forgotten_ = true;
    }
  }

 private:
  /// A forgotten frame has no file. It stays until frames are next read, so that freeing many small
  /// buffers does not move the others each time.
  void remove_forgotten() const noexcept {
    if (!std::exchange(has_forgotten_, false)) return;
    std::erase_if(frames_, [](const FileFrame& frame) { return !frame.file; });
  }

  mutable std::vector<FileFrame> frames_;
  mutable bool has_forgotten_ = false;
  bool is_current_ = false;
};

}  // namespace vmm::detail
