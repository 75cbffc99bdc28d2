#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <span>
#include <vector>

namespace vmm::detail {

/// The offsets or addresses from `begin` up to, but not including, `end`.
struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const noexcept { return end - begin; }
  [[nodiscard]] bool empty() const noexcept { return end == begin; }
  friend bool operator==(const Range&, const Range&) = default;
};

inline Range overlap(Range a, Range b) noexcept {
  const std::size_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// Calls `visit(part)` for each part of `range` between multiples of `unit`.
template <class Visit>
void split_at(std::size_t unit, Range range, Visit visit) {
  while (range.begin < range.end) {
    const std::size_t end = std::min(range.begin - range.begin % unit + unit, range.end);
    visit(Range{range.begin, end});
    range.begin = end;
  }
}

/// Adds a range that lies after all the others, joining it to the last if they touch.
inline void append(std::vector<Range>& ranges, Range range) {
  if (range.empty()) return;
  if (!ranges.empty() && ranges.back().end == range.begin) {
    ranges.back().end = range.end;
  } else {
    ranges.push_back(range);
  }
}

/// What is left of `ranges` without `holes`. Each list is in order, and has no overlaps.
inline std::vector<Range> subtract(const std::vector<Range>& ranges,
                                   const std::vector<Range>& holes) {
  std::vector<Range> left;
  std::size_t next = 0;
  for (Range range : ranges) {
    while (next < holes.size() && holes[next].end <= range.begin) ++next;
    for (std::size_t i = next; i < holes.size() && holes[i].begin < range.end; ++i) {
      append(left, overlap(range, {0, holes[i].begin}));
      range.begin = std::min(holes[i].end, range.end);
    }
    append(left, range);
  }
  return left;
}

/// Whether any of `ranges`, which are in order, overlaps `range`.
inline bool touches(std::span<const Range> ranges, Range range) noexcept {
  const auto next =
      std::ranges::partition_point(ranges, [&](Range other) { return other.end <= range.begin; });
  return next != ranges.end() && next->begin < range.end;
}

/// Those of some items that overlap `range`. Each has a `range()`, and these are in order.
template <class Item>
std::span<Item> overlapping(std::span<Item> items, Range range) noexcept {
  const auto ends_before = [&](const Item& item) { return item.range().end <= range.begin; };
  const auto starts_inside = [&](const Item& item) { return item.range().begin < range.end; };
  Item* const end = items.data() + items.size();
  Item* const first = std::partition_point(items.data(), end, ends_before);
  return {first, std::partition_point(first, end, starts_inside)};
}

/// A value for every offset; at first, `T{}` for all.
template <class T>
class RangeMap {
 public:
  /// After a failure every offset has its old value.
  void assign(Range range, T value) {
    if (range.empty()) return;
    const auto last = starts_.emplace(range.end, at(range.end)).first;
    const auto first = starts_.insert_or_assign(range.begin, value).first;
    starts_.erase(std::next(first), last);
    if (last->second == value) starts_.erase(last);
    if ((first != starts_.begin() ? std::prev(first)->second : T{}) == value) starts_.erase(first);
  }

  /// Calls `visit(part, value)` for the parts of `range`, in order.
  template <class Visit>
  void for_each(Range range, Visit visit) const {
    T value = at(range.begin);
    for (auto next = starts_.upper_bound(range.begin);
         next != starts_.end() && next->first < range.end; ++next) {
      visit(Range{range.begin, next->first}, value);
      range.begin = next->first;
      value = next->second;
    }
    visit(range, value);
  }

 private:
  [[nodiscard]] T at(std::size_t offset) const {
    const auto after = starts_.upper_bound(offset);
    return after == starts_.begin() ? T{} : std::prev(after)->second;
  }

  std::map<std::size_t, T> starts_;
};

}  // namespace vmm::detail
