#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "vmm/detail/backup/backup_block.hpp"
#include "vmm/detail/backup/file_backup.hpp"
#include "vmm/detail/backup/pinned_buffer.hpp"

namespace vmm::detail {

/// A block on its way to or from the device.
struct CopyJob {
  BackupBlock* block = nullptr;
  std::byte* base = nullptr;  ///< The device address of the backup's offset zero.
  Range rows = {};  ///< In the frame table: one for each live frame, if kernels need them.
  std::size_t end = unlimited;  ///< A load leaves out the frames from this offset on.
  bool may_use_device_buffer = true;

  [[nodiscard]] std::span<FrameRecord> frames() const noexcept {
    return block->frames_in({0, end});
  }
};

/// The `Frame`s that the kernels of one transfer work on. All rows are added first, and can be used
/// once `memory` holds `bytes()`.
class FrameTable {
 public:
  explicit FrameTable(const std::shared_ptr<PinnedBuffer>& memory) noexcept : memory_(memory) {}

  [[nodiscard]] Range add_rows(std::size_t count) noexcept {
    rows_ += count;
    return {rows_ - count, rows_};
  }

  void assign_rows(CopyJob& job) noexcept {
    std::size_t count = 0;
    for (const FrameRecord& record : job.frames()) count += record.is_live() ? 1 : 0;
    job.rows = add_rows(count);
  }

  [[nodiscard]] std::size_t bytes() const noexcept { return rows_ * sizeof(Frame); }

  /// False if it has rows, but the driver cannot show host memory to kernels.
  [[nodiscard]] bool is_visible_to_kernels() const noexcept {
    return rows_ == 0 || memory_->is_visible_to_kernels();
  }

  [[nodiscard]] std::span<Frame> rows(Range range) const noexcept {
    return {reinterpret_cast<Frame*>(memory_->data()) + range.begin, range.size()};
  }
  [[nodiscard]] Frame* rows_on_device(Range range) const {
    return reinterpret_cast<Frame*>(memory_->device_data()) + range.begin;
  }

  /// Calls `visit(record, frame)` for each row of a job.
  template <class Visit>
  void for_each_row(const CopyJob& job, Visit visit) const {
    Frame* frame = rows(job.rows).data();
    for (FrameRecord& record : job.frames()) {
      if (record.is_live()) visit(record, *frame++);
    }
  }

  /// `encoded` is where kernels find the block's encoded bytes, if they need them.
  void fill_rows(const CopyJob& job, std::byte* encoded = nullptr) const {
    for_each_row(job, [&](const FrameRecord& record, Frame& frame) {
      frame = record.to_frame(job.base + record.offset, encoded);
    });
  }

  /// For frames that are only digested. `base` is the device address of their offset zero.
  void fill_rows(Range range, std::span<const FileFrame> frames, std::byte* base) const noexcept {
    Frame* row = rows(range).data();
    for (const FileFrame& frame : frames) {
      *row++ = {base + frame.offset, nullptr, static_cast<std::uint32_t>(frame.size), 0, 0, {}};
    }
  }

  /// Once a job's save or load has ended: the first frame that its codec failed on, or null.
  [[nodiscard]] const FrameRecord* failed_frame(const CopyJob& job) const {
    if (job.block->is_plain() || job.rows.empty()) return nullptr;
    const FrameRecord* failed = nullptr;
    for_each_row(job, [&](const FrameRecord& record, const Frame& frame) {
      if (failed == nullptr && frame.packed_size == coding_failed) failed = &record;
    });
    return failed;
  }

 private:
  const std::shared_ptr<PinnedBuffer>& memory_;
  std::size_t rows_ = 0;
};

}  // namespace vmm::detail
