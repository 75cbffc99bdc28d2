#pragma once

#include <cstddef>
#include <map>
#include <span>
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

/// The next chunks of some planned segments, in the order in which a release takes them. Each comes
/// with a `Key` that stands for its segment.
template <class Key>
class ChunkOffers {
 public:
  struct Offer {
    Key key;
    Range chunk;
  };

  [[nodiscard]] bool empty() const noexcept { return offers_.empty(); }

  /// Offers the first chunk from `offset` on that is not offloaded. Returns false if there is none.
  bool add(Key key, SegmentBackup& segment, std::size_t offset) {
    const Range chunk = segment.region.first_device_chunk({offset, segment.region.size()});
    if (chunk.empty()) return false;
    offers_.emplace(Order{{.cost = cost_of(segment, chunk)}, chunk.size()}, Offer{key, chunk});
    return true;
  }

  /// Among chunks of the lowest rank: the largest of up to `bytes`, or else the smallest.
  Offer take(std::size_t bytes) {
    const EvictionRank lowest = offers_.begin()->first.first;
    auto offer = offers_.upper_bound({lowest, bytes});
    if (offer != offers_.begin()) --offer;
    return offers_.extract(offer).mapped();
  }

 private:
  /// A chunk's rank and size.
  using Order = std::pair<EvictionRank, std::size_t>;

  /// The bytes that would cross the link, out and back, in sixteenths of the chunk's size. Getting
  /// storage counts as one more copy.
  static double cost_of(SegmentBackup& segment, Range chunk) {
    std::size_t bytes = 0;
    for (const FileFrame& frame : segment.files.frames_in(chunk)) bytes += frame.size;
    split_at(segment.backup.window_size(), chunk, [&](Range part) {
      BackupBlock* block = segment.backup.block_at(part.begin);
      if (block == nullptr) return;
      // One with digests has probably not changed.
      const bool is_stored = block->is_current() || block->has_digests();
      const std::span<FrameRecord> frames = block->frames_in(part);
      if (is_stored && frames.size() == block->frames().size()) {
        bytes += block->stored_size();
        return;
      }
      const std::size_t copies = block->extent() != nullptr ? 2 : 3;
      for (const FrameRecord& frame : frames) {
        bytes += is_stored ? frame.stored_size : copies * frame.size;
      }
    });
    return static_cast<double>(divide_up(16 * bytes, chunk.size()));
  }

  std::multimap<Order, Offer> offers_;
};

/// What a release has left of a tag. With it the next one plans only the few segments that it may
/// take, so a series of releases takes no longer than one that goes as far.
struct ReleaseRemainder {
  ChunkOffers<SegmentBackup*> offers;
  std::size_t kept_bytes = 0;  ///< Of the whole tag.

  /// Removes the segments whose next chunks make up `bytes`.
  [[nodiscard]] std::vector<SegmentBackup*> take(std::size_t bytes) {
    std::vector<SegmentBackup*> segments;
    for (std::size_t taken = 0; taken < bytes && !offers.empty();) {
      const auto offer = offers.take(bytes - taken);
      segments.push_back(offer.key);
      taken += offer.chunk.size();
    }
    return segments;
  }
};

/// Chooses the chunks that a release gives back. Each segment goes from its start, so at each step
/// the choice is among the next chunk of each.
class ReleasePlan {
 public:
  /// The segments' backups must be planned. Those whose `end` is not yet their size take part.
  explicit ReleasePlan(std::vector<PlannedSegment>& segments) : segments_(segments) {
    for (std::size_t index = 0; index < segments.size(); ++index) offer_next_chunk(index);
  }

  /// Moves the ends on by at least `bytes`, if there are that many.
  void choose(std::size_t bytes) {
    for (std::size_t chosen = 0; chosen < bytes && !offers_.empty();) {
      const auto offer = offers_.take(bytes - chosen);
      segments_[offer.key].end = offer.chunk.end;
      chosen += offer.chunk.size();
      offer_next_chunk(offer.key);
    }
  }

 private:
  void offer_next_chunk(std::size_t index) {
    PlannedSegment& planned = segments_[index];
    if (!offers_.add(index, *planned.segment, planned.end)) {
      planned.end = planned.segment->region.size();
    }
  }

  std::vector<PlannedSegment>& segments_;
  ChunkOffers<std::size_t> offers_;  // By indices of `segments_`.
};

}  // namespace vmm::detail
