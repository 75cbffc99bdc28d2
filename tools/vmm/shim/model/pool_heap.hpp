#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "shim/model/captures.hpp"
#include "shim/model/chunk.hpp"
#include "shim/overflow/placement.hpp"

namespace vmm::run {

/// The pool cannot grow that far, so room on the device does not help.
struct PoolIsFull : Failure {
  PoolIsFull() : Failure(CUDA_ERROR_OUT_OF_MEMORY, "the pool is full") {}
};

/// The memory of one pool, which is allocated and freed in stream order. As the driver does, it
/// reserves and releases in *units*. It takes chunks only for the part of a unit that is needed.
class PoolHeap {
 public:
  static constexpr std::size_t unit = std::size_t{32} << 20U;

  using Stream = IdentifiedStream;

  /// `capacity` is a multiple of `unit`. `rights` include those of the device itself.
  PoolHeap(Chunks& chunks, Device& device, std::size_t capacity,
           std::vector<CUmemAccessDesc> rights)
      : all_chunks_(chunks), device_(device), rights_(std::move(rights)) {
    check(REAL(cuMemAddressReserve)(&addresses_.start, capacity, unit, 0, 0),
          "cuMemAddressReserve");
    addresses_.size = capacity;
    holes_.add(addresses_);
  }
  PoolHeap(const PoolHeap&) = delete;
  PoolHeap& operator=(const PoolHeap&) = delete;
  ~PoolHeap() {
    chunks_.clear();
    REAL(cuMemAddressFree)(addresses_.start, addresses_.size);
  }

  [[nodiscard]] Range addresses() const noexcept { return addresses_; }
  [[nodiscard]] std::size_t reserved_bytes() const noexcept { return units_.size() * unit; }
  [[nodiscard]] bool has_pending_frees() const noexcept { return !pending_.empty(); }

  /// The unit that has `address`, and its id.
  [[nodiscard]] std::pair<Range, std::uint64_t> unit_around(CUdeviceptr address) const {
    return {{unit_start(address), unit}, units_.at(unit_start(address))};
  }

  /// Takes memory that is idle, or that the stream itself has freed, or else new memory.
  CUdeviceptr allocate(std::size_t size, Stream stream) {
    for (auto [own, end] = pending_.equal_range(stream.id); own != end; ++own) {
      if (const auto address = own->second.ranges.take(size)) return *address;
    }
    if (const auto address = idle_.take(size)) return *address;
    poll();
    if (const auto address = idle_.take(size)) return *address;
    return take_run(size, stream);
  }

  /// Makes the stream wait for all frees on other streams, so that it can have their memory. False
  /// if there are none.
  bool take_over_pending_frees(Stream stream) {
    const auto is_others = [&](const auto& entry) {
      return entry.first != stream.id && !entry.second.ranges.all().empty();
    };
    if (std::ranges::none_of(pending_, is_others)) return false;
    Pending& own = pending_of(stream);
    for (const auto& entry : pending_) {
      if (is_others(entry)) entry.second.fence.block(stream.handle);
    }
    own.fence.move_to_end_of(stream.handle);
    for (auto& entry : pending_) {
      if (is_others(entry)) own.ranges.add(std::exchange(entry.second.ranges, {}));
    }
    return true;
  }

  void free(Range range, Stream stream) {
    Pending& pending = pending_of(stream);
    pending.fence.move_to_end_of(stream.handle);
    pending.ranges.add(range);
  }

  /// For memory that the program has finished with. Its earlier user may not have, on the stream
  /// that it was allocated on.
  void free_at_once(Range range, std::uint64_t allocating_stream) {
    Pending* latest = latest_of(allocating_stream);
    (latest != nullptr ? latest->ranges : idle_).add(range);
  }

  /// Releases unused units until that would leave less than `keep`.
  void trim(std::size_t keep) {
    poll();
    std::vector<CUdeviceptr> starts;
    starts.reserve(units_.size());
    for (const auto& [start, id] : units_) starts.push_back(start);
    for (; !starts.empty() && reserved_bytes() - unit >= keep; starts.pop_back()) {
      const auto first = chunks_.lower_bound(starts.back());
      const auto last = chunks_.lower_bound(starts.back() + unit);
      if (!std::all_of(first, last, [&](const auto& entry) { return is_idle(entry); })) continue;
      for (auto next = first; next != last;) drop(next++);
      units_.erase(starts.back());
    }
  }

  /// Gives back all unused memory, and keeps the units reserved. False if there was none.
  bool drop_idle_chunks() {
    poll();
    const std::size_t before = chunks_.size();
    for (auto next = chunks_.begin(); next != chunks_.end();) {
      if (const auto entry = next++; is_idle(*entry)) drop(entry);
    }
    return chunks_.size() != before;
  }

  void set_rights(std::vector<CUmemAccessDesc> rights, const CUmemAccessDesc& change) {
    rights_ = std::move(rights);
    for (const auto& [start, chunk] : chunks_) {
      check(REAL(cuMemSetAccess)(start, chunk->size(), &change, 1), "cuMemSetAccess", device_, 0);
    }
  }

  /// Keeps the chunks under a range resident, for as long as the pool has them.
  void share(Range range) {
    for (const auto& [start, chunk] : chunks_) {
      if (range.overlaps({start, chunk->size()})) chunk->share();
    }
  }

  /// Waits for the frees on the streams of a context that is about to end.
  void forget(CUcontext context) {
    for (const auto& [id, pending] : pending_) {
      if (pending.fence.context() == context) pending.fence.wait();
    }
    poll();
    spares_.clear();
  }

 private:
  /// Frees on one stream. The fence comes after the last of them. A stream that keeps freeing and
  /// is never idle would never pass it, so each has up to two of these, and the earlier is closed.
  struct Pending {
    explicit Pending(CUstream stream) : fence(stream) {}

    Fence fence;
    RangeSet ranges;
    bool is_closed = false;  ///< It takes no more frees, so its fence stays where it is.
  };

  static constexpr std::size_t most_spares = 256;

  using PendingMap = std::multimap<std::uint64_t, Pending>;
  using ChunkMap = std::map<CUdeviceptr, std::unique_ptr<Chunk>>;

  /// Finds out which frees have been passed, and closes the earliest that have not.
  void poll() {
    for (auto next = pending_.begin(); next != pending_.end();) {
      const auto entry = next++;
      if (!entry->second.fence.is_passed()) {
        if (pending_.count(entry->first) == 1) entry->second.is_closed = true;
        continue;
      }
      idle_.add(std::exchange(entry->second.ranges, {}));
      auto node = pending_.extract(entry);
      if (spares_.size() < most_spares) spares_.push_back(std::move(node));
    }
  }

  Pending* latest_of(std::uint64_t stream_id) {
    const auto [first, end] = pending_.equal_range(stream_id);
    return first != end ? &std::prev(end)->second : nullptr;
  }

  /// The one that takes the stream's next free.
  Pending& pending_of(Stream stream) {
    if (Pending* latest = latest_of(stream.id); latest != nullptr && !latest->is_closed)
      return *latest;
    if (!spares_.empty()) {
      auto node = std::move(spares_.back());
      spares_.pop_back();
      node.key() = stream.id;
      node.mapped().is_closed = false;
      if (node.mapped().fence.context() == context_of(stream.handle))
        return pending_.insert(std::move(node))->second;
    }
    return pending_.emplace(stream.id, stream.handle)->second;
  }

  [[nodiscard]] CUdeviceptr unit_start(CUdeviceptr address) const noexcept {
    return address - (address - addresses_.start) % unit;
  }

  [[nodiscard]] bool is_idle(const ChunkMap::value_type& entry) const {
    return idle_.has({entry.first, entry.second->size()});
  }

  void drop(ChunkMap::iterator entry) {
    const Range range{entry->first, entry->second->size()};
    idle_.remove(range);
    holes_.add(range);
    chunks_.erase(entry);
  }

  /// The lowest start of `size` addresses that are each in one of the sets.
  static std::optional<CUdeviceptr> find_run(std::size_t size, const std::vector<RangeSet*>& sets) {
    std::vector<std::pair<CUdeviceptr, std::size_t>> all;
    for (const RangeSet* set : sets) all.insert(all.end(), set->all().begin(), set->all().end());
    std::ranges::sort(all);
    Range run;
    for (const auto& [start, length] : all) {
      run = start == run.end() ? Range{run.start, run.size + length} : Range{start, length};
      if (run.size >= size) return run.start;
    }
    return std::nullopt;
  }

  CUdeviceptr take_run(std::size_t size, Stream stream) {
    if (size > device_.capacity()) throw PoolIsFull{};
    std::vector<RangeSet*> sets{&idle_};
    for (auto [own, end] = pending_.equal_range(stream.id); own != end; ++own)
      sets.push_back(&own->second.ranges);
    std::optional<CUdeviceptr> start = find_run(size, sets);
    sets.push_back(&holes_);
    if (!start) start = find_run(size, sets);
    if (!start) throw PoolIsFull{};
    const Range range{*start, size};
    fill_holes(range);
    for (RangeSet* set : sets) set->remove(range);
    return *start;
  }

  /// The chunks that `range` lacks. None crosses the border of a unit.
  [[nodiscard]] std::vector<Range> missing_chunks(Range range) const {
    // The driver's time goes by the chunk, so a large pool takes whole units.
    const bool is_large = units_.size() >= 4 && device_.limit().bytes() == unlimited;
    const std::size_t step = is_large ? unit : device_.page_size();
    const CUdeviceptr end = addresses_.start + round_up(range.end() - addresses_.start, step);
    std::vector<Range> missing;
    for (const auto& [hole, size] : holes_.all()) {
      if (!range.overlaps({hole, size})) continue;
      for (CUdeviceptr next = hole; next < std::min(end, hole + size);
           next = missing.back().end()) {
        missing.push_back({next, std::min({end, hole + size, unit_start(next) + unit}) - next});
      }
    }
    return missing;
  }

  /// It does all or nothing.
  void fill_holes(Range range) {
    const std::vector<Range> missing = missing_chunks(range);
    if (missing.empty()) return;
    std::size_t bytes = 0;
    for (const Range each : missing) bytes += each.size;
    if (missing.size() > 1) bytes = check_room_for(device_, bytes);
    ChunkMap made;
    try {
      for (const Range each : missing) {
        auto chunk =
            std::make_unique<Chunk>(all_chunks_, device_, each.size, device_.ordinary_memory(),
                                    Chunk::Sleep::goes, range.size);
        chunk->map(each);
        check(REAL(cuMemSetAccess)(each.start, each.size, rights_.data(), rights_.size()),
              "cuMemSetAccess", device_, 0);
        made.emplace(each.start, std::move(chunk));
      }
    } catch (const Shortage&) {
      throw Shortage{device_.ordinal(), bytes};
    }
    chunks_.merge(made);
    for (const Range each : missing) {
      holes_.remove(each);
      idle_.add(each);
      units_.try_emplace(unit_start(each.start), new_id());
    }
  }

  Chunks& all_chunks_;
  Device& device_;
  std::vector<CUmemAccessDesc> rights_;
  Range addresses_;
  std::map<CUdeviceptr, std::uint64_t> units_;  // The ids of those that are reserved.
  ChunkMap chunks_;
  RangeSet holes_;                             // They have no chunk.
  RangeSet idle_;                              // Any stream can have them.
  PendingMap pending_;                         // By the ids of the streams, the earlier first.
  std::vector<PendingMap::node_type> spares_;  // So that their events can be used again.
};

}  // namespace vmm::run
