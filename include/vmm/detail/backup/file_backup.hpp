#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/source_file.hpp"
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

  [[nodiscard]] Range range() const noexcept { return {offset, offset + size}; }
};

/// The frames of some consecutive device memory that files back. Like a `Backup`, it knows offsets
/// only, and is not thread-safe.
class FileBackup {
 public:
  /// In order.
  [[nodiscard]] std::span<const FileFrame> frames_in(Range range) const noexcept {
    return overlapping(std::span<const FileFrame>{frames_}, range);
  }
  [[nodiscard]] std::span<const FileFrame> frames() const noexcept { return frames_; }

  /// The same, with neighbours joined.
  [[nodiscard]] std::vector<Range> ranges_in(Range range) const {
    std::vector<Range> ranges;
    for (const FileFrame& frame : frames_in(range)) append(ranges, frame.range());
    return ranges;
  }

  /// Whether each frame is known to hold what was loaded.
  [[nodiscard]] bool is_current() const noexcept { return is_current_ || frames_.empty(); }
  void mark_current() noexcept { is_current_ = true; }
  void mark_outdated() noexcept { is_current_ = false; }

  /// Adds frames that are in order, in place of any that they overlap. If it throws, nothing has
  /// changed.
  void tie(const std::vector<FileFrame>& added) {
    if (added.empty()) return;
    const Range hull{added.front().offset, added.back().range().end};
    const std::span<const FileFrame> old = frames_in(hull);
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
    const std::span<const FileFrame> gone = frames_in(range);
    const auto first = frames_.begin() + (gone.data() - frames_.data());
    frames_.erase(first, first + std::ssize(gone));
  }

 private:
  std::vector<FileFrame> frames_;
  bool is_current_ = false;
};

}  // namespace vmm::detail
