#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "vmm/detail/arena/file_check.hpp"
#include "vmm/detail/backup/file_reader.hpp"
#include "vmm/detail/streaming/streamed_tag.hpp"
#include "vmm/streaming_options.hpp"

namespace vmm::detail {

/// What a layer was made from: the caller's memory, which is read only during construction, and
/// files.
class LayerSource {
 public:
  /// Checks the parts, and opens the files.
  LayerSource(const StreamedTag& tag, const StreamedLayer& layer) : tag_(&tag) {
    std::vector<const LayerPart*> parts;
    for (const LayerPart& part : layer.parts) {
      check_within(part.offset, part.size, layer.size, "a part");
      if (part.size != 0) parts.push_back(&part);
    }
    std::ranges::sort(parts, {}, &LayerPart::offset);
    std::size_t end = 0;
    for (const LayerPart* part : parts) {
      if (part->offset < end) {
        fail(Cause::invalid_argument, "two parts overlap at " + std::to_string(part->offset));
      }
      append(gaps_, {end, part->offset});
      end = part->offset + part->size;
      add(*part);
    }
    append(gaps_, {end, layer.size});
  }

  [[nodiscard]] bool has_only_files() const noexcept { return in_memory_.empty(); }

  /// Whether all its bytes can be read again at any later time.
  [[nodiscard]] bool is_lasting() const {
    return has_only_files() && std::ranges::all_of(in_files_, IntactTest{});
  }

  /// From now on, the bytes are copied before a writer gets their file.
  void hold() {
    FrameHolder holder;
    holder.add(in_files_);
    holder.hold(tag_->rescue_target());
  }
  void drop_holds() noexcept {
    for (FileFrame& part : in_files_) part.hold.reset();
  }

  /// Writes the layer to device memory that no work uses, and waits for that.
  void load(std::byte* to) const {
    std::vector<FileFrame> frames;
    for (const FileFrame& part : in_files_) {
      split_at(tag_->context().frame_size(), part.range(), [&](Range range) {
        const std::uint64_t file_offset = part.file_offset + (range.begin - part.offset);
        frames.push_back({range.begin, range.size(), part.file, file_offset, {}, part.hold});
      });
    }
    CopyEngine engine{tag_->context()};
    const AnyStream& stream = engine.side_stream();
    for (const Range gap : gaps_) stream.fill(to + gap.begin, std::byte{0}, gap.size());
    for (const MemoryPart& part : in_memory_) {
      tag_->allocator().copy(to + part.offset, part.data, part.size);  // It may be in a paused tag.
    }
    if (!frames.empty()) {
      FileReader reader{tag_->context(), engine};
      reader.set_base(reader.add(frames), to);
      reader.start();
      reader.finish_without_digests();
    }
    stream.synchronize();
    check_files();
  }

  /// For a source that has only files. `to` is host memory.
  void read(std::size_t offset, std::span<std::byte> to) const {
    std::memset(to.data(), 0, to.size());
    const Range wanted{offset, offset + to.size()};
    for (const FileFrame& part : overlapping(std::span{in_files_}, wanted)) {
      const Range both = overlap(part.range(), wanted);
      part.file->read(part.hold.get(), part.file_offset + (both.begin - part.offset),
                      to.subspan(both.begin - offset, both.size()));
    }
    check_files();
  }

 private:
  struct MemoryPart {
    std::size_t offset;
    std::size_t size;
    const void* data;
  };

  void add(const LayerPart& part) {
    if (part.data != nullptr) return in_memory_.push_back({part.offset, part.size, part.data});
    if (part.file.path.empty() && !part.file.read) {
      fail(Cause::invalid_argument, "a part has neither data nor a file");
    }
    const auto file =
        tag_->context().source_files().open(part.file, tag_->rescue_target().directory);
    file->check_has(part.file.offset, part.size);
    in_files_.push_back({part.offset, part.size, file, part.file.offset});
  }

  /// After a read: throws if a writer may have come before it.
  void check_files() const {
    for (const FileFrame& part : in_files_) {
      if (part.hold ? !part.hold->is_reliable() : part.file->was_modified()) part.fail_changed();
    }
  }

  const StreamedTag* tag_;
  std::vector<MemoryPart> in_memory_;
  std::vector<FileFrame> in_files_;  // One for each part, in order, whatever its size.
  std::vector<Range> gaps_;
};

}  // namespace vmm::detail
