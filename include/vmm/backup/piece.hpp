#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "vmm/backup/disk.hpp"
#include "vmm/backup/slab.hpp"
#include "vmm/coding/frame.hpp"
#include "vmm/detail/range.hpp"

namespace vmm::detail {

/// The record of one `Frame`: kept bytes that lie in one page.
struct Part {
  std::size_t offset = 0;  ///< In the span.
  std::uint32_t size = 0;
  std::uint32_t live = 0;  ///< The bytes not freed since. At zero, the page may be gone.
  std::uint32_t at = 0;    ///< In the piece's storage.
  std::uint32_t stored = 0;
  bool stale = true;  ///< The save that is under way must copy it.
  std::uint64_t pattern = 0;
  Digest digest = {};

  [[nodiscard]] Range range() const noexcept { return {offset, offset + size}; }

  /// `storage` is null for a kernel that only reads the device.
  [[nodiscard]] Frame frame(std::byte* data, std::byte* storage) const noexcept {
    return {data, storage != nullptr && stored != 0 ? storage + at : nullptr, size, stored, pattern,
            {}};
  }
};

/// The kept bytes of one window of a span: the unit in which backups are stored and moved.
template <Backend B>
struct Piece {
  std::vector<Part> parts;  ///< In order, and back to back in storage.
  bool packed = false;
  std::size_t stored = 0;

  // One of the two, or none if nothing is stored.
  std::unique_ptr<Slab<B>> slab;
  std::unique_ptr<DiskExtent> extent;

  bool current = false;   ///< Storage holds the buffers' contents.
  bool retained = false;  ///< Storage holds what the buffers held at the last pause.
  bool digested = false;  ///< Storage holds what the parts' digests describe.
  bool on_trial = false;  ///< The storage goes again if the call that got it fails.

  [[nodiscard]] std::size_t live_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const Part& part : parts) bytes += part.live;
    return bytes;
  }

  [[nodiscard]] bool has_storage() const noexcept { return extent || (slab && slab->is_pinned()); }

  [[nodiscard]] std::span<Part> parts_in(Range range) noexcept {
    const auto first = std::partition_point(parts.begin(), parts.end(), [&](const Part& part) {
      return part.range().end <= range.begin;
    });
    return {first, std::partition_point(first, parts.end(),
                                        [&](const Part& part) { return part.offset < range.end; })};
  }

  /// Lays the parts out by their `stored` sizes. Packing must save 3% to be worth the kernels.
  void lay_out(bool measured) noexcept {
    std::size_t plain = 0;
    stored = 0;
    for (const Part& part : parts) {
      plain += part.size;
      stored += part.stored;
    }
    packed = measured && stored < plain - plain / 32;
    stored = 0;
    for (Part& part : parts) {
      if (!packed) part.stored = part.size;
      part.at = static_cast<std::uint32_t>(stored);
      stored += part.stored;
    }
  }
};

}  // namespace vmm::detail
