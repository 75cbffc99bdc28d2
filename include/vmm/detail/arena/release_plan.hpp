#pragma once

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "vmm/detail/arena/tag_backups.hpp"
#include "vmm/eviction_rank.hpp"

namespace vmm::detail {

/// A segment of a tag that is being paused.
struct PlannedSegment {
  SegmentBackup* segment;
  std::size_t end;         ///< It gives back the memory before this offset.
  std::size_t number = 0;  ///< In the saver's order.
};

/// Chooses the chunks that a release gives back. Each segment goes from its start, so at each step
/// the choice is among the next chunk of each.
class ReleasePlan {
 public:
  /// The segments' backups must be planned. Those whose `end` is not yet their size take part.
  explicit ReleasePlan(std::vector<PlannedSegment>& segments) : segments_(segments) {
    for (std::size_t index = 0; index < segments.size(); ++index) offer_next_chunk(index);
  }

  /// Moves the ends on by at least `bytes`, if there are that many. Among chunks of the lowest rank
  /// it takes the largest that is needed whole, or else the smallest.
  void choose(std::size_t bytes) {
    std::size_t chosen = 0;
    while (chosen < bytes && !offers_.empty()) {
      const EvictionRank lowest = offers_.begin()->first.first;
      auto offer = offers_.upper_bound({lowest, bytes - chosen});
      if (offer != offers_.begin()) --offer;
      const std::size_t index = offer->second;
      offers_.erase(offer);
      const Range chunk = next_chunk(segments_[index]);
      segments_[index].end = chunk.end;
      chosen += chunk.size();
      offer_next_chunk(index);
    }
  }

 private:
  /// A chunk's rank and size.
  using Offer = std::pair<EvictionRank, std::size_t>;

  /// Empty if none is left.
  static Range next_chunk(const PlannedSegment& planned) {
    const RegionImpl& region = planned.segment->region;
    return region.first_committed_chunk({planned.end, region.size()});
  }

  /// The bytes that would cross the link, out and back, in sixteenths of the chunk's size.
  static double cost_of(SegmentBackup& segment, Range chunk) {
    std::size_t bytes = 0;
    for (const FileFrame& frame : segment.files.frames_in(chunk)) bytes += frame.size;
    split_at(segment.backup.window_size(), chunk, [&](Range part) {
      BackupBlock* block = segment.backup.block_at(part.begin);
      if (block == nullptr) return;
      // One with digests has probably not changed.
      const bool is_stored = block->is_current() || block->has_digests();
      for (const FrameRecord& frame : block->frames_in(part)) {
        bytes += is_stored ? frame.stored_size : 2 * std::size_t{frame.size};
      }
    });
    return static_cast<double>(divide_up(16 * bytes, chunk.size()));
  }

  void offer_next_chunk(std::size_t index) {
    PlannedSegment& planned = segments_[index];
    const Range chunk = next_chunk(planned);
    if (chunk.empty()) {
      planned.end = planned.segment->region.size();
    } else {
      offers_.emplace(Offer{{.cost = cost_of(*planned.segment, chunk)}, chunk.size()}, index);
    }
  }

  std::vector<PlannedSegment>& segments_;
  std::multimap<Offer, std::size_t> offers_;  // To indices of `segments_`.
};

}  // namespace vmm::detail
