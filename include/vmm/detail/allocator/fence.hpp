#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

namespace vmm::detail {

/// A point in a stream's work. Ticks rise across all streams of an allocator.
struct Fence {
  std::uint64_t stream = 0;
  std::uint64_t tick = 0;  ///< Zero stands for a point that has been passed.

  [[nodiscard]] bool is_pending() const noexcept { return tick != 0; }
};

/// Which fences had been passed at some moment.
struct FenceProgress {
  std::uint64_t horizon = 0;  ///< Later ticks had not been given out.
  std::vector<Fence> busy;    ///< For each stream with work left, the last tick that it passed.

  [[nodiscard]] static FenceProgress everything() {
    return {std::numeric_limits<std::uint64_t>::max(), {}};
  }

  [[nodiscard]] bool has_passed(Fence fence) const noexcept {
    return fence.tick <= horizon && std::ranges::none_of(busy, [&](Fence last) {
             return last.stream == fence.stream && last.tick < fence.tick;
           });
  }
};

/// The latest fence of each of some streams.
class FenceSet {
 public:
  void add(Fence fence) {
    if (covers(fence)) return;
    fences_.reserve(fences_.size() + 1);
    std::erase_if(fences_, [&](Fence old) { return old.stream == fence.stream; });
    fences_.push_back(fence);
  }

  /// Whether work that waits for this set has waited for `fence` too.
  [[nodiscard]] bool covers(Fence fence) const noexcept {
    return !fence.is_pending() || std::ranges::any_of(fences_, [&](Fence known) {
      return known.stream == fence.stream && known.tick >= fence.tick;
    });
  }

  [[nodiscard]] bool empty() const noexcept { return fences_.empty(); }
  [[nodiscard]] const Fence* begin() const noexcept { return fences_.data(); }
  [[nodiscard]] const Fence* end() const noexcept { return fences_.data() + fences_.size(); }

 private:
  std::vector<Fence> fences_;
};

}  // namespace vmm::detail
