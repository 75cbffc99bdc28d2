#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "vmm/detail/backup/backup_block.hpp"
#include "vmm/detail/backup/backup_context.hpp"

namespace vmm::detail {

/// A block on its way to or from the device.
struct CopyJob {
  BackupBlock* block = nullptr;
  std::byte* base = nullptr;  ///< The device address of the backup's offset zero.
  Range rows = {};  ///< In the frame table: one for each live frame, if kernels need them.
};

/// Queues the copies and kernels that move blocks across the link. Destroying it waits for all of
/// them, so no memory is given up under a copy.
class CopyEngine {
 public:
  /// How many threads move the blocks that need staging. Each has a buffer for one block.
  static constexpr std::size_t staging_threads = 4;

  struct Staging {
    std::optional<AnyStream> stream;
    std::shared_ptr<PinnedBuffer> buffer;
  };

  explicit CopyEngine(BackupContext& context)
      : context_(context), streams_(context.borrow_streams()) {}
  CopyEngine(const CopyEngine&) = delete;
  CopyEngine& operator=(const CopyEngine&) = delete;

  ~CopyEngine() {
    bool reusable = drain(streams_->side);
    for (const AnyStream& stream : streams_->main) reusable = drain(stream) && reusable;
    for (Staging& staging : staging_) {
      if (staging.stream) drain(*staging.stream);
      context_.destroy_in_background(std::move(staging.buffer));
    }
    if (reusable) context_.device().quietly([&] { context_.return_streams(streams_); });
  }

  // Setting up: `assign_rows` for each job that needs a kernel, and then `reserve`.

  void assign_rows(CopyJob& job) noexcept {
    job.rows.begin = rows_;
    for (const FrameRecord& record : job.block->frames()) rows_ += record.is_live() ? 1 : 0;
    job.rows.end = rows_;
  }

  void reserve(std::size_t events) {
    while (streams_->events.size() < events) streams_->events.emplace_back(context_.device());
    std::shared_ptr<PinnedBuffer>& table = streams_->frame_table;
    if (rows_ * sizeof(Frame) <= (table ? table->size() : 0)) return;
    auto larger = context_.host_memory().make_scratch((rows_ + rows_ / 4) * sizeof(Frame));
    context_.destroy_in_background(std::exchange(table, std::move(larger)));
  }

  /// False if rows were assigned, but the driver cannot show host memory to kernels.
  [[nodiscard]] bool can_run_kernels() const noexcept {
    return rows_ == 0 || streams_->frame_table->is_visible_to_kernels();
  }

  // Streams and events.

  [[nodiscard]] const AnyStream& side_stream() const noexcept { return streams_->side; }
  /// Plain copies all take one stream, so that they arrive in order.
  [[nodiscard]] const AnyStream& stream_for(const BackupBlock& block) noexcept {
    return streams_->main[block.is_plain() ? 0 : turn_++ % 2];
  }
  [[nodiscard]] AnyEvent& event(std::size_t index) const noexcept {
    return streams_->events[index];
  }

  /// For the use of one staging thread. `size` is the same in every call.
  const Staging& staging(std::size_t thread, std::size_t size) {
    Staging& staging = staging_.at(thread);
    if (!staging.stream) staging.stream.emplace(context_.device());
    if (!staging.buffer) staging.buffer = context_.host_memory().make_scratch(size);
    return staging;
  }

  // The frame table.

  /// Calls `visit(record, frame)` for each row of a job.
  template <class Visit>
  void for_each_row(const CopyJob& job, Visit visit) const {
    auto* frame = reinterpret_cast<Frame*>(streams_->frame_table->data()) + job.rows.begin;
    for (FrameRecord& record : job.block->frames()) {
      if (record.is_live()) visit(record, *frame++);
    }
  }

  /// `stored` is where the block's encoded bytes are, if the kernel needs them.
  void fill_rows(const CopyJob& job, const PinnedBuffer* stored = nullptr) const {
    std::byte* extent = stored != nullptr ? stored->device_data() : nullptr;
    for_each_row(job, [&](const FrameRecord& record, Frame& frame) {
      frame = record.to_frame(job.base + record.offset, extent);
    });
  }

  // These queue work. The first two need their rows filled.

  void digest(Range rows, const AnyStream& stream) const {
    const AnyBackend::Scope scope{context_.device().context()};
    context_.kernels().digest(rows_on_device(rows), rows.size(), context_.key(), stream.native());
  }

  void measure(CodecId codec, Range rows, const AnyStream& stream) const {
    launch(codec_of(codec).measure, rows, stream);
  }

  /// Copies the frames that need it into `to`.
  void save(const CopyJob& job, const PinnedBuffer& to, const AnyStream& stream) const {
    if (!job.block->is_plain()) {
      fill_rows(job, &to);
      return launch(codec_of(job.block->codec()).encode, job.rows, stream);
    }
    const auto needs_copy = [](const FrameRecord& record) { return record.needs_copy; };
    for_each_run(job.block->frames(), needs_copy, [&](const FrameRecord& first, std::size_t size) {
      stream.copy(to.data() + first.stored_offset, job.base + first.offset, size);
    });
  }

  /// Copies the live frames from `from`, which is null if nothing is stored. It fills the rows.
  void load(const CopyJob& job, const PinnedBuffer* from, const AnyStream& stream) const {
    if (!job.rows.empty()) fill_rows(job, from);
    if (!job.block->is_plain())
      return launch(codec_of(job.block->codec()).decode, job.rows, stream);
    const auto is_live = [](const FrameRecord& record) { return record.is_live(); };
    for_each_run(job.block->frames(), is_live, [&](const FrameRecord& first, std::size_t size) {
      stream.copy(job.base + first.offset, from->data() + first.stored_offset, size);
    });
  }

 private:
  /// Calls `copy(first frame, bytes)` for each run of adjacent frames that are `wanted`.
  template <class Wanted, class Copy>
  static void for_each_run(std::span<const FrameRecord> frames, Wanted wanted, Copy copy) {
    for (auto next = frames.begin(); next != frames.end();) {
      const FrameRecord& first = *next++;
      if (!wanted(first)) continue;
      std::size_t end = first.range().end;
      for (; next != frames.end() && wanted(*next) && next->offset == end; ++next)
        end += next->size;
      copy(first, end - first.offset);
    }
  }

  [[nodiscard]] Frame* rows_on_device(Range rows) const {
    return reinterpret_cast<Frame*>(streams_->frame_table->device_data()) + rows.begin;
  }

  template <class Kernel>
  void launch(Kernel kernel, Range rows, const AnyStream& stream) const {
    const AnyBackend::Scope scope{context_.device().context()};
    kernel(context_.kernels(), rows_on_device(rows), rows.size(), stream.native());
  }

  /// A wait that fails again and again means a fault, after which nothing runs.
  bool drain(const AnyStream& stream) const noexcept {
    for (int attempt = 0; attempt < 3; ++attempt) {
      if (context_.device().quietly([&] { stream.synchronize(); })) return true;
    }
    return false;
  }

  BackupContext& context_;
  std::unique_ptr<CopyStreams> streams_;
  std::array<Staging, staging_threads> staging_;
  std::size_t rows_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace vmm::detail
