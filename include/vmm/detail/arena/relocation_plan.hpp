#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/arena/transfer_impl.hpp"
#include "vmm/detail/region/relocation.hpp"
#include "vmm/pause_options.hpp"

namespace vmm::detail {

/// Which memory of some tags is to move, and where to.
struct RelocationRequest {
  Location to = Location::device;
  std::size_t bytes = unlimited;  ///< Rounded up to whole chunks.
  /// If there are any, only the chunks that they touch move.
  std::span<const ByteRange> ranges = {};

  /// That of the user's call.
  [[nodiscard]] const char* name() const noexcept {
    if (ranges.empty()) return to == Location::host ? "offload" : "resume";
    return to == Location::host ? "offload_range" : "resume_range";
  }

  /// Whether only as much of the tag moves as fits.
  [[nodiscard]] bool is_optional_for(const TagOptions& options) const noexcept {
    return to == Location::device && ranges.empty() && options.overflow;
  }
};

/// All of a buffer of zero bytes is empty too.
inline bool is_empty(ByteRange bytes) noexcept {
  return bytes.size == 0 || (bytes.data == nullptr && bytes.size == whole_buffer);
}

/// The buffer that holds `bytes`, but with their `addresses`. Throws if there is none.
inline BufferLocation locate_bytes(const AllocatorImpl& allocator, ByteRange bytes,
                                   const char* operation) {
  const bool is_whole = bytes.size == whole_buffer;
  BufferLocation buffer = allocator.locate(bytes.data, is_whole ? 0 : bytes.size, operation);
  if (!is_whole) buffer.addresses = {address_of(bytes.data), address_of(bytes.data) + bytes.size};
  return buffer;
}

/// Chooses the chunks that a request moves, for one quiesced tag after another. An offload takes
/// the latest buffers and their ends first, which is where a cache is unused, and small buffers
/// last. The way back is in the opposite order.
class RelocationPlan {
 public:
  RelocationPlan(const AllocatorImpl& allocator, const RelocationRequest& request)
      : request_(request), bytes_left_(request.bytes) {
    for (const ByteRange bytes : request.ranges) {
      if (is_empty(bytes)) continue;
      wanted_.assign(locate_bytes(allocator, bytes, request.name()).addresses, true);
    }
  }

  /// Throws if a chunk that has to move is exported.
  [[nodiscard]] std::vector<Relocation> choose(const ArenaTag& tag) {
    const std::vector<PlacedChunk> chunks = chunks_in_order(tag);
    std::vector<Relocation> chosen;
    std::map<ChunkId, Shared, std::owner_less<>> shared;
    for (const PlacedChunk& placed : chunks) {
      if (bytes_left_ == 0) break;
      if (!is_wanted(placed) || shared.contains(placed.chunk.id)) continue;
      if (!can_move(tag, *placed.region)) continue;
      if (placed.chunk.is_aliased) shared.emplace(placed.chunk.id, Shared{chosen.size(), &placed});
      chosen.emplace_back(*placed.region, placed.chunk.range);
      bytes_left_ = excess(bytes_left_, placed.chunk.range.size());
    }
    for (const PlacedChunk& placed : chunks) {
      const auto entry = shared.find(placed.chunk.id);
      if (entry == shared.end() || entry->second.chosen_at == &placed) continue;
      chosen[entry->second.index].add_alias(*placed.region, placed.chunk.range.begin);
    }
    return chosen;
  }

 private:
  struct PlacedChunk {
    RegionImpl* region;
    RegionImpl::Chunk chunk;
  };

  /// A chosen chunk that has aliases.
  struct Shared {
    std::size_t index;
    const PlacedChunk* chosen_at;
  };

  [[nodiscard]] std::vector<PlacedChunk> chunks_in_order(const ArenaTag& tag) const {
    std::vector<PlacedChunk> chunks;
    for (const LockedTag::SegmentView& view : tag.memory.segments()) {
      if (!view.is_growable && !is_requested(*view.region, view.region->whole())) continue;
      for (const RegionImpl::Chunk& chunk : view.region->committed_chunks(view.region->whole())) {
        chunks.push_back({view.region, chunk});
      }
    }
    if (request_.to == Location::host) std::ranges::reverse(chunks);
    return chunks;
  }

  [[nodiscard]] bool is_wanted(const PlacedChunk& placed) const {
    return placed.chunk.is_offloaded == (request_.to == Location::device) &&
           is_requested(*placed.region, placed.chunk.range);
  }

  /// Whether the request's ranges touch those offsets, or it has none.
  [[nodiscard]] bool is_requested(const RegionImpl& region, Range offsets) const {
    bool is_touched = request_.ranges.empty();
    const std::size_t base = address_of(region.data());
    wanted_.for_each({base + offsets.begin, base + offsets.end},
                     [&](Range, bool is_set) { is_touched = is_touched || is_set; });
    return is_touched;
  }

  [[nodiscard]] bool can_move(const ArenaTag& tag, const RegionImpl& region) const {
    if (!region.is_shareable() || !tag.memory.is_exported(region)) return true;
    if (request_.is_optional_for(*tag.options)) return false;
    fail(Cause::invalid_state, "the buffer at " + format_address(region.data()) + " in " +
                                   quoted_tag(tag.memory.name()) +
                                   " is exported, and its importers would keep the old memory");
  }

  const RelocationRequest& request_;
  std::size_t bytes_left_;
  RangeMap<bool> wanted_;  // By address.
};

/// What the host chunks for `relocations` have to be.
inline void add_host_requests(std::span<const Relocation> relocations,
                              std::vector<HostChunkPool::Request>& requests) {
  for (const Relocation& relocation : relocations) {
    requests.push_back({relocation.size(), relocation.region().is_shareable()});
  }
}

}  // namespace vmm::detail
