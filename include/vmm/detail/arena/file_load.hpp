#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/file_check.hpp"
#include "vmm/detail/backup/backup_reader.hpp"
#include "vmm/detail/backup/file_reader.hpp"
#include "vmm/detail/backup/reporter.hpp"
#include "vmm/file_range.hpp"

namespace vmm::detail {

/// One call of `load`. Making it locks the tags and checks everything, and changes nothing.
class FileLoad {
 public:
  /// The ranges must outlive this.
  FileLoad(ArenaState& arena, std::span<const LoadRange> ranges)
      : arena_(arena),
        reporter_(arena.options()),
        no_captures_(arena.allocator()->exclude_captures(tags_of(ranges))),
        lock_(arena.allocator(), tags_of(ranges)) {
    lock_.quiesce();
    std::multimap<std::size_t, std::size_t> by_address;
    std::vector<FileFrame> wholes;  // Each range as one, with its file.
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const FileRange& from = ranges[i].from;
      const bool is_open = i != 0 && name_one_file(from, ranges[i - 1].from);
      wholes.push_back({0, ranges[i].size, is_open ? wholes.back().file : open(from), from.offset});
      wholes.back().file->check_has(from.offset, ranges[i].size);
      if (ranges[i].size != 0) by_address.emplace(address_of(ranges[i].data), std::size_t{i});
    }
    std::size_t end = 0;
    for (const auto& [address, index] : by_address) {
      if (address < std::exchange(end, address + ranges[index].size)) {
        fail(Cause::invalid_argument,
             "two ranges overlap at " + format_address(ranges[index].data));
      }
      add(ranges[index].data, wholes[index]);
    }
  }

  Report run() {
    {
      const auto timer = reporter_.all("load");
      wait_for_device();
      hold_files();
      read();
      check_modified_files();
      for (Target& target : targets_) tie(target);
    }
    return reporter_.report();
  }

 private:
  /// What goes into one segment.
  struct Target {
    ArenaTag tag;
    RegionImpl* region;
    std::vector<FileFrame> frames = {};
  };

  [[nodiscard]] std::vector<std::string> tags_of(std::span<const LoadRange> ranges) const {
    std::vector<std::string> names;
    for (const LoadRange& range : ranges) {
      if (range.size == 0) continue;
      std::string name = arena_.allocator()->locate(range.data, range.size, "the target").tag;
      if (names.empty() || names.back() != name) names.push_back(std::move(name));
    }
    return names;
  }

  static bool name_one_file(const FileRange& a, const FileRange& b) noexcept {
    return !a.read && !b.read && a.path == b.path && a.immutable == b.immutable;
  }

  [[nodiscard]] std::shared_ptr<const SourceFile> open(const FileRange& from) const {
    const std::string directory =
        lock_.tags().empty() ? "" : arena_.options_of(lock_.tags().front().name())->directory;
    return arena_.backup_context().source_files().open(from, directory);
  }

  [[nodiscard]] ArenaTag writable_tag(const std::string& name) const {
    for (const LockedTag& locked : lock_.tags()) {
      if (locked.name() != name) continue;
      ArenaTag tag = arena_.tag(locked);
      if (tag.state->access() == Access::read_write) return tag;
      fail(Cause::invalid_state, quoted_tag(name) + " is " + tag.state->state_name());
    }
    fail(Cause::invalid_argument, "the buffer was freed or moved");
  }

  /// Cuts a range into frames. Ranges come in the order of their addresses.
  void add(const void* data, const FileFrame& whole) {
    const BufferLocation buffer = arena_.allocator()->locate(data, whole.size, "the target");
    if (targets_.empty() || targets_.back().region != buffer.segment) {
      targets_.push_back({writable_tag(buffer.tag), buffer.segment});
    }
    const std::size_t begin = address_of(data) - address_of(buffer.segment->data());
    if (!buffer.segment->is_committed({begin, begin + whole.size})) {
      fail(Cause::invalid_argument,
           "the target at " + format_address(data) + " is not all committed");
    }
    split_at(arena_.backup_context().frame_size(), {begin, begin + whole.size}, [&](Range frame) {
      targets_.back().frames.push_back(
          {frame.begin, frame.size(), whole.file, whole.file_offset + (frame.begin - begin)});
    });
    reporter_.expect(whole.size);
  }

  void wait_for_device() {
    const auto timer = reporter_.waiting();
    for (const LockedTag& tag : lock_.tags()) tag.synchronize();
  }

  /// So that a writer who comes during the load does not change what is read.
  void hold_files() {
    if (targets_.empty()) return;
    FrameHolder holder;
    for (Target& target : targets_) holder.add(target.frames);
    holder.hold(rescue_target_of(arena_.backup_context(), targets_.front().tag));
  }

  /// Where nothing kept a writer out, the device may have got old bytes mixed with new ones. So
  /// what came from a file that was modified meanwhile is read again, and must be the same.
  void check_modified_files() const {
    const SourceFile* last = nullptr;
    bool was_modified = false;
    for (const Target& target : targets_) {
      for (const FileFrame& frame : target.frames) {
        if (frame.hold && frame.hold->is_reliable()) continue;
        if (frame.file.get() != last) was_modified = frame.file->was_modified();
        last = frame.file.get();
        if (was_modified) read_and_check(frame, arena_.backup_context().key());
      }
    }
  }

  /// What is not tied is saved like any other bytes. An older frame in its place no longer has its
  /// digest, so the next pause unties that.
  static void tie(Target& target) {
    std::erase_if(target.frames, [](const FileFrame& frame) {
      return frame.file->protection() == SourceFile::Protection::none;
    });
    for (FileFrame& frame : target.frames) frame.hold.reset();
    if (!target.frames.empty()) target.tag.backups().tie(*target.region, target.frames);
  }

  /// Calls `visit(target, frames)` for the frames of each window that has any.
  template <class Visit>
  void for_each_window(Visit visit) {
    const std::size_t size = arena_.backup_context().window_size();
    for (Target& target : targets_) {
      for (std::span<FileFrame> rest{target.frames}; !rest.empty();) {
        const std::size_t end = round_down(rest.front().offset, size) + size;
        const std::span<FileFrame> frames = overlapping(rest, {0, end});
        visit(target, frames);
        rest = rest.subspan(frames.size());
      }
    }
  }

  void read() {
    const auto timer = reporter_.copying();
    CopyEngine engine{arena_.backup_context()};
    FileReader reader{arena_.backup_context(), engine};
    for_each_window([&](const Target& target, std::span<FileFrame> frames) {
      reader.set_base(reader.add(frames), target.region->data());
    });
    engine.reserve(0);
    if (!engine.table().is_visible_to_kernels()) {
      fail(Cause::unavailable, "kernels need registered host memory, which this driver lacks");
    }
    reader.start();
    std::size_t job = 0;
    for_each_window([&](const Target&, std::span<FileFrame> frames) {
      const Frame* arrived = reader.finish(job++).data();
      std::size_t bytes = 0;
      for (FileFrame& frame : frames) {
        frame.digest = arrived++->digest;
        bytes += frame.size;
      }
      reporter_.report().loaded_bytes += bytes;
      reporter_.advance(bytes);
    });
  }

  ArenaState& arena_;
  Reporter reporter_;
  const CaptureExclusions no_captures_;
  TagLock lock_;
  std::vector<Target> targets_;
};

}  // namespace vmm::detail
