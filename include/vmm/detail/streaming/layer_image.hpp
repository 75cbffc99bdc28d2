#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/pinner.hpp"
#include "vmm/detail/codec/layer_unpacking.hpp"
#include "vmm/detail/codec/packing_codec.hpp"

namespace vmm::detail {

/// The form in which a layer is stored, the same in host and in device memory. With kernels, it is
/// the packed frames that layer_unpacking.hpp describes. Without, it is the plain bytes.
///
/// This is the layout, and holds none of the bytes. The calls that take device memory wait until
/// they are done, and no other work may be using it.
class LayerImage {
 public:
  /// A plain one.
  LayerImage(BackupContext& context, std::size_t layer_size)
      : context_(&context), layer_size_(layer_size), size_(layer_size) {}

  /// Makes it the packed image of the layer at `data`, if there are kernels.
  void measure(std::byte* data) {
    if (!context_->has_kernels()) return;
    split_at(context_->frame_size(), {0, layer_size_}, [&](Range frame) {
      frames_.push_back({0, 0, static_cast<std::uint32_t>(frame.size()), 0});
    });
    CopyEngine engine{*context_};
    const std::span<const Frame> rows = run(engine, packing_codec().measure, data, nullptr);
    size_ = 0;
    for (std::size_t i = 0; i < frames_.size(); ++i) {
      frames_[i] = {size_ + sizeof(Stamp), rows[i].pattern, rows[i].size, rows[i].packed_size};
      size_ += rows[i].packed_size + 2 * sizeof(Stamp);
    }
    std::random_device random;
    for (std::uint32_t& word : stamp_.words) word = random() | 1U;  // Never that of zeroed memory.
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] std::size_t layer_size() const noexcept { return layer_size_; }
  [[nodiscard]] bool is_packed() const noexcept { return !frames_.empty(); }
  [[nodiscard]] std::span<const ImageFrame> frames() const noexcept { return frames_; }

  /// The image of the layer at `data`, in new host memory that is not charged to the cap.
  [[nodiscard]] std::unique_ptr<PinnedBuffer> save(std::byte* data) const {
    if (!is_packed()) return copy_to_host(data);
    std::unique_ptr<PinnedBuffer> image = allocate();
    CopyEngine engine{*context_};
    for (const ImageFrame& frame : frames_) {
      std::memcpy(image->data() + frame.offset - sizeof(Stamp), &stamp_, sizeof(Stamp));
      std::memcpy(image->data() + frame.offset + frame.packed_size, &stamp_, sizeof(Stamp));
    }
    if (has_failed(run(engine, packing_codec().encode, data, image->device_data()))) {
      fail(Cause::damaged, "a layer has changed since the streamer first read it");
    }
    return image;
  }

  /// The way back.
  void load(std::byte* to, const PinnedBuffer& image) const {
    if (!is_packed()) return copy_to_device(to, image);
    CopyEngine engine{*context_};
    if (has_failed(run(engine, packing_codec().decode, to, image.device_data()))) {
      fail(Cause::damaged, "a packed layer is damaged");
    }
  }

  // These two copy the image as it is.
  [[nodiscard]] std::unique_ptr<PinnedBuffer> copy_to_host(const std::byte* from) const {
    std::unique_ptr<PinnedBuffer> image = allocate();
    copy(image->data(), from);
    return image;
  }
  void copy_to_device(std::byte* to, const PinnedBuffer& image) const { copy(to, image.data()); }

  /// Queues the kernel that unpacks it. `job` has all the addresses.
  void queue_unpacking(LayerUnpacking job, StreamHandle stream) const {
    job.count = frames_.size();
    job.frame_size = context_->frame_size();
    job.stamp = stamp_;
    const AnyBackend::Scope scope{context_->device().context()};
    context_->kernels().unpack_layer(job, stream);
  }

  /// Gives the layer's bytes from `offset` on, on the CPU. `fetch(offset, to)` reads the image.
  template <class Fetch>
  void read(std::size_t offset, std::span<std::byte> to, Fetch fetch) const {
    if (!is_packed()) return fetch(offset, to);
    const std::size_t frame_size = context_->frame_size();
    std::vector<std::byte> packed(frame_size);
    std::vector<std::byte> plain(frame_size);
    split_at(frame_size, {offset, offset + to.size()}, [&](Range part) {
      const ImageFrame& frame = frames_[part.begin / frame_size];
      fetch(frame.offset, std::span{packed}.first(frame.packed_size));
      unpack_frame({plain.data(), packed.data(), frame.size, frame.packed_size, frame.pattern, {}});
      std::memcpy(&to[part.begin - offset], &plain[part.begin % frame_size], part.size());
    });
  }

  /// What to copy to a prefetch buffer for `bytes` of the image. Ranges that tile the image still
  /// cover it. For a packed one they are whole frames, and as long as the stamps need.
  [[nodiscard]] Range to_prefetch(Range bytes) const {
    if (!is_packed()) return bytes;
    const auto frames_before = [&](std::size_t offset) {
      const auto starts_before = [&](const ImageFrame& f) { return start_of(f) < offset; };
      return static_cast<std::size_t>(std::ranges::partition_point(frames_, starts_before) -
                                      frames_.begin());
    };
    std::size_t first = frames_before(bytes.begin);
    const std::size_t last = frames_before(bytes.end);
    if (first == last) return {};
    const std::size_t end = last < frames_.size() ? start_of(frames_[last]) : size_;
    const std::size_t longest_frame = context_->frame_size() + 2 * sizeof(Stamp);
    while (first != 0 && end - start_of(frames_[first]) < longest_frame) --first;
    return {start_of(frames_[first]), end};
  }

 private:
  static std::size_t start_of(const ImageFrame& frame) noexcept {
    return frame.offset - sizeof(Stamp);
  }

  static bool has_failed(std::span<const Frame> rows) {
    return std::ranges::any_of(rows, [](const Frame& f) { return f.packed_size == coding_failed; });
  }

  [[nodiscard]] std::unique_ptr<PinnedBuffer> allocate() const {
    std::unique_ptr<PinnedBuffer> buffer =
        context_->host_memory().make_untouched(size_, "keep a layer");
    Pinner{*context_, {buffer.get()}}.pin_next();
    return buffer;
  }

  void copy(std::byte* to, const std::byte* from) const {
    const CopyEngine engine{*context_};
    engine.side_stream().copy(to, from, size_);
    engine.side_stream().synchronize();
  }

  /// Runs one of the codec's kernels on all frames, and returns its rows. It takes two launches to
  /// fill the link.
  std::span<const Frame> run(CopyEngine& engine, Codec::Launch kernel, std::byte* data,
                             std::byte* image) const {
    const Range all = engine.table().add_rows(frames_.size());
    engine.reserve(0);
    const std::span<Frame> rows = engine.table().rows(all);
    for (std::size_t i = 0; i < frames_.size(); ++i) {
      const ImageFrame& frame = frames_[i];
      std::byte* const packed = image != nullptr ? image + frame.offset : nullptr;
      rows[i] = {data + i * context_->frame_size(),
                 packed,
                 frame.size,
                 frame.packed_size,
                 frame.pattern,
                 {}};
    }
    engine.launch(kernel, {0, all.end / 2}, engine.main_stream(0));
    engine.launch(kernel, {all.end / 2, all.end}, engine.main_stream(1));
    engine.main_stream(0).synchronize();
    engine.main_stream(1).synchronize();
    return rows;
  }

  BackupContext* context_;
  std::size_t layer_size_;
  std::size_t size_;
  std::vector<ImageFrame> frames_;  // Empty if it is plain.
  Stamp stamp_ = {};
};

}  // namespace vmm::detail
