#pragma once

// Reads backups with the CPU alone, so that it works after the device has faulted.

#include <cstddef>
#include <cstring>
#include <optional>
#include <vector>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/file_backup.hpp"
#include "vmm/detail/codec/codecs.hpp"

namespace vmm::detail {

/// Whether a block has all of `range`.
inline bool holds_all(BackupBlock& block, Range range) noexcept {
  std::size_t bytes = 0;
  for (const FrameRecord& record : block.frames_in(range)) {
    if (record.is_live()) bytes += overlap(record.range(), range).size();
  }
  return bytes == range.size();
}

/// Copies `range`, which the block holds.
inline void read_block(BackupBlock& block, Range range, std::byte* to) {
  std::optional<HostPages> staging;
  std::byte* stored = block.buffer() != nullptr ? block.buffer()->data() : nullptr;
  if (block.needs_staging()) {
    stored = staging.emplace(block.extent()->size()).data();
    block.extent()->read({stored, block.stored_size()});
  }
  std::vector<std::byte> decoded(block.is_plain() ? 0 : frame_bytes);
  for (const FrameRecord& record : block.frames_in(range)) {
    if (!block.is_plain()) {
      codec_of(block.codec()).decode_on_cpu(record.to_frame(decoded.data(), stored));
    }
    const std::byte* frame = block.is_plain() ? stored + record.stored_offset : decoded.data();
    const Range wanted = overlap(record.range(), range);
    std::memcpy(to + (wanted.begin - range.begin), frame + (wanted.begin - record.offset),
                wanted.size());
  }
}

/// Throws unless the frame's file still gives what was loaded.
inline std::vector<std::byte> read_and_check(const FileFrame& frame, const DigestKey& key) {
  std::vector<std::byte> bytes(frame.size);
  frame.read(bytes);
  if (digest_of(key, bytes) != frame.digest) frame.fail_changed();
  return bytes;
}

/// Copies the part of a frame that lies in `range`. `to` is where the start of `range` goes.
inline void read_file_frame(const FileFrame& frame, const DigestKey& key, Range range,
                            std::byte* to) {
  const std::vector<std::byte> bytes = read_and_check(frame, key);
  const Range wanted = overlap(frame.range(), range);
  std::memcpy(to + (wanted.begin - range.begin), bytes.data() + (wanted.begin - frame.offset),
              wanted.size());
}

/// Where `range`, which the block holds, lies in host memory; null unless it is stored plain there.
inline const std::byte* find_in_host_memory(BackupBlock& block, Range range) noexcept {
  if (block.buffer() == nullptr || !block.is_plain()) return nullptr;
  const FrameRecord& first = block.frames_in(range).front();
  return block.buffer()->data() + first.stored_offset + (range.begin - first.offset);
}

}  // namespace vmm::detail
