#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "vmm/detail/allocator/block.hpp"
#include "vmm/detail/allocator/export_tracker.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/region/region_impl.hpp"

namespace vmm::detail {

struct Tag;

/// One region of a tag, tiled by blocks. The registry's lock guards all but `region`.
struct Segment : std::enable_shared_from_this<Segment> {
  enum class Kind {
    heap,      ///< Small and stream-ordered buffers share it.
    fixed,     ///< One buffer, committed whole.
    growable,  ///< One `GrowableBuffer`.
  };

  /// The arguments after `what` are those of `RegionImpl`.
  template <class... Args>
  Segment(Tag& first_owner, Kind what, Args&&... args)
      : owner(&first_owner), kind(what), region(std::forward<Args>(args)...) {
    if (kind == Kind::heap) return;
    only_block.data = data;  // One by one: nvcc mistranslates designated initialisers here.
    only_block.size = region.size();
    only_block.segment = this;
    only_block.state = Block::State::busy;
    first = &only_block;
  }

  [[nodiscard]] Tag& tag() const noexcept { return *owner; }

  Tag* owner;  ///< Only that of a fixed segment can change.
  const Kind kind;
  RegionImpl region;
  std::byte* const data = region.data();
  const std::size_t chunk_size = region.chunk_size();

  Block* first = nullptr;
  Block only_block;  ///< Unused in a heap segment.
  ExportTracker exports;

  // For a growable buffer.
  Mutex resize_mutex;     ///< Orders its decommits with its background commits.
  Range to_commit_ahead;  ///< What is left to commit in the background.
};

/// A block's offsets in its segment.
inline Range range_of(const Block& block) noexcept {
  const auto offset = static_cast<std::size_t>(block.data - block.segment->data);
  return {offset, offset + block.size};
}

/// The bytes of a buffer that its user may touch.
inline std::size_t usable_size(const Block& block) noexcept {
  return block.segment->kind == Segment::Kind::growable ? block.size : block.requested;
}

/// Where a live buffer is, for the layer above.
struct BufferLocation {
  std::string tag;
  RegionImpl* segment;  ///< Valid while the buffer is live, or the tag is quiesced.
  Range addresses;      ///< Of the bytes that its user may touch.
  bool is_growable;
};

/// The bytes of a block that have memory behind them, whether or not other blocks alias it.
inline std::size_t committed_size(const Block& block) noexcept {
  return block.segment->kind == Segment::Kind::growable ? block.requested : block.size;
}

}  // namespace vmm::detail
