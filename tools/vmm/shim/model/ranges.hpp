#pragma once

// Ranges of device addresses, and tables of things that each have one.

#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace vmm::run {

/// Of every allocation, as the driver's.
inline constexpr std::size_t allocation_alignment = 512;

struct Range {
  CUdeviceptr start = 0;
  std::size_t size = 0;

  [[nodiscard]] CUdeviceptr end() const noexcept { return start + size; }
  [[nodiscard]] bool has(CUdeviceptr address) const noexcept { return address - start < size; }
  [[nodiscard]] bool has(Range part) const noexcept {
    return has(part.start) && part.size <= end() - part.start;
  }
  [[nodiscard]] bool overlaps(Range other) const noexcept {
    return (other.size != 0 && has(other.start)) || (size != 0 && other.has(start));
  }
};

/// In a map from starts to things with a `range`: the first that overlaps `range`, or null.
template <class Map>
auto* find_overlap(Map& map, Range range) {
  auto next = map.upper_bound(range.start);
  if (next != map.begin() && std::prev(next)->second.range.has(range.start)) --next;
  return next != map.end() && next->second.range.overlaps(range) ? &next->second : nullptr;
}

template <class Map>
auto* find_around(Map& map, CUdeviceptr address) {
  return find_overlap(map, Range{address, 1});
}

/// For a buffer or a block. It is never used again, and the driver's own count up from 1.
inline std::uint64_t new_id() noexcept {
  static std::atomic<std::uint64_t> next = std::uint64_t{1} << 31U;
  return next.fetch_add(1, std::memory_order_relaxed);
}

/// A set of addresses, such as the free ones of a pool.
class RangeSet {
 public:
  RangeSet() = default;
  /// No range that it gives out crosses a multiple of `border`.
  explicit RangeSet(std::size_t border) : border_(border) {}

  /// The sizes by their starts.
  [[nodiscard]] const std::map<CUdeviceptr, std::size_t>& all() const noexcept { return sizes_; }

  void add(Range range) {
    auto after = sizes_.lower_bound(range.start);
    if (after != sizes_.begin() && joins_at(range.start)) {
      if (const auto before = std::prev(after); before->first + before->second == range.start) {
        range = {before->first, before->second + range.size};
        erase(before);
      }
    }
    if (after != sizes_.end() && after->first == range.end() && joins_at(range.end())) {
      range.size += after->second;
      erase(after);
    }
    insert(range);
  }

  void add(const RangeSet& others) {
    for (const auto& [start, size] : others.sizes_) add(Range{start, size});
  }

  /// Takes the start of the smallest range that is large enough.
  std::optional<CUdeviceptr> take(std::size_t size) {
    const auto best = by_size_.lower_bound({size, 0});
    if (best == by_size_.end()) return std::nullopt;
    const auto [found_size, start] = *best;
    erase(sizes_.find(start));
    if (found_size != size) insert({start + size, found_size - size});
    return start;
  }

  /// Removes whatever it has of `range`.
  void remove(Range range) {
    for (auto next = first_ending_after(range.start);
         next != sizes_.end() && next->first < range.end();) {
      const Range found{next->first, next->second};
      erase(next++);
      if (found.start < range.start) insert({found.start, range.start - found.start});
      if (found.end() > range.end()) insert({range.end(), found.end() - range.end()});
    }
  }

  [[nodiscard]] bool has(Range range) const {
    const auto found = first_ending_after(range.start);
    return found != sizes_.end() && Range{found->first, found->second}.has(range);
  }

  [[nodiscard]] bool overlaps(Range range) const {
    const auto found = first_ending_after(range.start);
    return found != sizes_.end() && range.overlaps({found->first, found->second});
  }

 private:
  using Sizes = std::map<CUdeviceptr, std::size_t>;
  using BySize = std::set<std::pair<std::size_t, CUdeviceptr>>;

  [[nodiscard]] bool joins_at(CUdeviceptr address) const noexcept {
    return border_ == 0 || address % border_ != 0;
  }

  [[nodiscard]] Sizes::const_iterator first_ending_after(CUdeviceptr address) const {
    const auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return after;
    const auto before = std::prev(after);
    return before->first + before->second > address ? before : after;
  }

  void insert(Range range) {
    sizes_.emplace(range.start, range.size);
    by_size_.emplace(range.size, range.start);
  }

  void erase(Sizes::const_iterator entry) {
    by_size_.erase({entry->second, entry->first});
    sizes_.erase(entry);
  }

  std::size_t border_ = 0;
  Sizes sizes_;
  BySize by_size_;
};

}  // namespace vmm::run
