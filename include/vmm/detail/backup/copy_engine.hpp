#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/backup_block.hpp"
#include "vmm/detail/backup/backup_context.hpp"
#include "vmm/detail/backup/device_buffers.hpp"
#include "vmm/detail/backup/frame_table.hpp"

namespace vmm::detail {

/// Queues the copies and kernels that move blocks across the link. Destroying it waits for all of
/// them, so no memory is given up under a copy.
class CopyEngine {
 public:
  /// How many threads move the blocks that need staging. Each has a buffer for one block.
  static constexpr std::size_t staging_threads = 4;

  struct Staging {
    const AnyStream* stream = nullptr;
    std::optional<AnyStream> own_stream;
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
      if (staging.own_stream) drain(*staging.own_stream);
      context_.destroy_in_background(std::move(staging.buffer));
    }
    if (reusable) context_.device().quietly([&] { context_.return_streams(streams_); });
  }

  [[nodiscard]] const AnyDevice& device() const noexcept { return context_.device(); }

  // Setting up: rows for each job that needs a kernel, and then `reserve`.

  [[nodiscard]] FrameTable& table() noexcept { return table_; }
  [[nodiscard]] const FrameTable& table() const noexcept { return table_; }

  void reserve(std::size_t events) {
    grow(streams_->events, events);
    if (table_.bytes() > size_of(streams_->frame_table)) {
      replace(streams_->frame_table, table_.bytes() + table_.bytes() / 4);
    }
  }

  /// For a transfer of `blocks` encoded blocks, each of up to `size` bytes: gets `DeviceBuffers` if
  /// they pay and there is room.
  void try_to_get_device_buffers(std::size_t blocks, std::size_t size, std::size_t keep_free) {
    constexpr std::size_t fewest_blocks = 8;
    if (blocks >= fewest_blocks)
      device_buffers_ = DeviceBuffers::if_room(device(), size, keep_free);
  }
  /// Once all that was queued has ended.
  void free_device_buffers() noexcept { device_buffers_.reset(); }

  /// With at least that many bytes and events.
  [[nodiscard]] CopyStreams::FileStaging& file_staging(std::size_t size, std::size_t events) {
    CopyStreams::FileStaging& staging = streams_->file_staging;
    grow(staging.events, events);
    if (size > size_of(staging.buffer)) replace(staging.buffer, size);
    return staging;
  }

  // Streams and events.

  [[nodiscard]] const AnyStream& side_stream() const noexcept { return streams_->side; }
  [[nodiscard]] const AnyStream& main_stream(std::size_t index) const noexcept {
    return streams_->main[index];
  }
  [[nodiscard]] AnyEvent& event(std::size_t index) const noexcept {
    return streams_->events[index];
  }

  /// Calls `queue(stream)`, which queues copies of about `bytes`, and records `done` after them.
  ///
  /// The device serves one stream's copies until that stream has to wait, and only then those of
  /// another. So after each window's worth of bytes, ours change streams and wait for the copy
  /// before them. Other streams' copies then go in between, and ours still arrive in order.
  template <class Queue>
  void queue_copies(std::size_t bytes, AnyEvent& done, Queue queue) {
    if (last_done_ != nullptr && bytes_in_turn_ + bytes > context_.window_size()) {
      last_done_->block(change_streams());
    }
    bytes_in_turn_ += bytes;
    queue_and_record(done, queue);
  }

  /// The same for the blocks of one window. Encoded blocks change streams each time and do not
  /// wait, so that the link does not idle during a kernel or between two.
  template <class Queue>
  void queue_blocks(std::span<const CopyJob> jobs, AnyEvent& done, Queue queue) {
    if (!jobs.front().block->is_plain()) {
      change_streams();
      return queue_and_record(done, queue);
    }
    std::size_t bytes = 0;
    for (const CopyJob& job : jobs) bytes += job.block->stored_size();
    queue_copies(bytes, done, queue);
  }

  /// For the use of one staging thread. `size` is the same in every call.
  const Staging& staging(std::size_t thread, std::size_t size) {
    Staging& staging = staging_.at(thread);
    try {
      if (staging.stream == nullptr) staging.stream = &staging.own_stream.emplace(device());
    } catch (const OutOfMemory&) {
      staging.stream = &side_stream();  // A resume may have just filled the device.
    }
    if (!staging.buffer) staging.buffer = context_.host_memory().make_scratch(size);
    return staging;
  }

  // These queue work. The first three need their rows filled.

  void digest(Range range, const AnyStream& stream) const {
    const AnyBackend::Scope scope{context_.device().context()};
    context_.kernels().digest(table_.rows_on_device(range), range.size(), context_.key(),
                              stream.native());
  }

  void measure(CodecId codec, Range rows, const AnyStream& stream) const {
    launch(codec_of(codec).measure, rows, stream);
  }

  void launch(Codec::Launch kernel, Range rows, const AnyStream& stream,
              PackedOn where = PackedOn::host) const {
    const AnyBackend::Scope scope{context_.device().context()};
    kernel(context_.kernels(), table_.rows_on_device(rows), rows.size(), where, stream.native());
  }

  /// Copies the frames that need it into `to`.
  void save(const CopyJob& job, const PinnedBuffer& to, const AnyStream& stream) const {
    if (!job.block->is_plain()) return encode(job, to, stream);
    const auto needs_copy = [](const FrameRecord& record) { return record.needs_copy; };
    for_each_run(job.block->frames(), needs_copy, [&](const FrameRecord& first, std::size_t size) {
      stream.copy(to.data() + first.stored_offset, job.base + first.offset, size);
    });
  }

  /// Copies the live frames from `from`, which is null if nothing is stored. It fills the rows.
  void load(const CopyJob& job, const PinnedBuffer* from, const AnyStream& stream) const {
    if (!job.block->is_plain()) return decode(job, from, stream);
    if (!job.rows.empty()) table_.fill_rows(job);
    const auto is_live = [](const FrameRecord& record) { return record.is_live(); };
    for_each_run(job.frames(), is_live, [&](const FrameRecord& first, std::size_t size) {
      stream.copy(job.base + first.offset, from->data() + first.stored_offset, size);
    });
  }

 private:
  /// Each main stream has one, so its own order keeps the uses apart. Null for any other stream.
  [[nodiscard]] std::byte* device_buffer_for(const CopyJob& job,
                                             const AnyStream& stream) const noexcept {
    if (!device_buffers_ || !job.may_use_device_buffer) return nullptr;
    for (std::size_t i = 0; i < streams_->main.size(); ++i) {
      if (&stream == &main_stream(i)) return device_buffers_->data(i);
    }
    return nullptr;
  }

  void encode(const CopyJob& job, const PinnedBuffer& to, const AnyStream& stream) const {
    const Codec::Launch kernel = codec_of(job.block->codec()).encode;
    std::byte* const buffer = device_buffer_for(job, stream);
    if (buffer == nullptr) {
      table_.fill_rows(job, to.device_data());
      return launch(kernel, job.rows, stream);
    }
    table_.fill_rows(job, buffer);
    launch(kernel, job.rows, stream, PackedOn::device);
    copy_encoded(job, to.data(), buffer, stream);
  }

  void decode(const CopyJob& job, const PinnedBuffer* from, const AnyStream& stream) const {
    if (job.rows.empty()) return;
    const Codec::Launch kernel = codec_of(job.block->codec()).decode;
    std::byte* const buffer = device_buffer_for(job, stream);
    if (buffer == nullptr || from == nullptr) {
      table_.fill_rows(job, from != nullptr ? from->device_data() : nullptr);
      return launch(kernel, job.rows, stream);
    }
    copy_encoded(job, buffer, from->data(), stream);
    table_.fill_rows(job, buffer);
    launch(kernel, job.rows, stream, PackedOn::device);
  }

  /// Copies the encoded bytes of the live frames, at their offsets in the extent.
  static void copy_encoded(const CopyJob& job, std::byte* to, const std::byte* from,
                           const AnyStream& stream) {
    std::vector<Range> runs;
    for (const FrameRecord& record : job.frames()) {
      const std::size_t begin = record.stored_offset;
      if (record.is_live()) append(runs, {begin, begin + record.stored_size});
    }
    for (const Range run : runs) stream.copy(to + run.begin, from + run.begin, run.size());
  }

  const AnyStream& change_streams() noexcept {
    bytes_in_turn_ = 0;
    return main_stream(++turn_ % 2);
  }

  template <class Queue>
  void queue_and_record(AnyEvent& done, Queue queue) {
    const AnyStream& stream = main_stream(turn_ % 2);
    queue(stream);
    done.record(stream);
    last_done_ = &done;
  }

  static std::size_t size_of(const std::shared_ptr<PinnedBuffer>& buffer) noexcept {
    return buffer ? buffer->size() : 0;
  }

  void replace(std::shared_ptr<PinnedBuffer>& buffer, std::size_t size) {
    context_.destroy_in_background(
        std::exchange(buffer, context_.host_memory().make_scratch(size)));
  }

  void grow(std::vector<AnyEvent>& events, std::size_t count) const {
    while (events.size() < count) events.emplace_back(context_.device());
  }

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

  /// A wait that fails again and again means a fault, after which nothing runs.
  bool drain(const AnyStream& stream) const noexcept {
    for (int attempt = 0; attempt < 3; ++attempt) {
      if (context_.device().quietly([&] { stream.synchronize(); })) return true;
    }
    return false;
  }

  BackupContext& context_;
  std::unique_ptr<CopyStreams> streams_;
  FrameTable table_{streams_->frame_table};
  std::array<Staging, staging_threads> staging_;
  std::unique_ptr<DeviceBuffers> device_buffers_;
  std::size_t turn_ = 0;
  std::size_t bytes_in_turn_ = 0;
  const AnyEvent* last_done_ = nullptr;
};

}  // namespace vmm::detail
