#pragma once

#include <cstddef>
#include <utility>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/copy_engine.hpp"

namespace vmm::detail {

/// A block that is to be saved.
struct SaveJob {
  using Position = std::pair<std::size_t, std::size_t>;  ///< The backup's number, and the window.

  CopyJob copy;
  Backup* backup;
  const TagOptions* options;
  Position position;
  /// Work on the device may write to it meanwhile. A digest from the device then shows only whether
  /// a frame is worth copying, so the CPU digests what was stored.
  bool may_change;
  CodecId codec = CodecId::plain;
  bool compares = false;  ///< Only frames whose digests differ from the block's need a copy.
  bool needs_digests = false;
  bool is_unchanged = false;

  [[nodiscard]] BackupBlock& block() const noexcept { return *copy.block; }

  /// `has_kernels` is false where the driver cannot show host memory to kernels. Codecs and change
  /// detection only save time, but verifying is a promise, and fails at its kernel.
  void choose_kernels(bool has_kernels) {
    // A codec reads a frame twice, and encoding a block that was saved ahead would copy all of it.
    const bool stays_plain = may_change || (block().is_saved_ahead() && block().is_plain());
    codec = has_kernels && !stays_plain ? select_codec(*options) : CodecId::plain;
    compares = has_kernels && block().has_digests() &&
               (options->detect_changes || may_change || block().is_saved_ahead());
    const bool keeps_digests = options->verify || (has_kernels && options->detect_changes);
    needs_digests = compares || (keeps_digests && !may_change);
  }

  [[nodiscard]] std::size_t bytes_to_copy() const noexcept {
    std::size_t bytes = 0;
    for (const FrameRecord& record : block().frames()) {
      if (record.needs_copy) bytes += record.stored_size;
    }
    return bytes;
  }

  void copy_all_frames() const noexcept {
    for (FrameRecord& record : block().frames()) record.needs_copy = true;
  }

  void mark_saved() const {
    using Digests = BackupBlock::Digests;
    if (may_change) return block().mark_saved_ahead(*options);
    block().mark_saved(*options, needs_digests ? Digests::present : Digests::absent);
  }
};

}  // namespace vmm::detail
