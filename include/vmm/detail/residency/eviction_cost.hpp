#pragma once

// The `EvictionRank::cost` of a model is its `Demand`, times the mean `return_cost` of its bytes.

#include <cmath>
#include <cstdint>

#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// How much a model is wanted: its uses, of which recent ones count most. Time is the number of
/// wakes so far, of any model, so the policy is the same at any speed. A burst of uses between two
/// wakes counts once.
class Demand {
 public:
  void add_use(std::uint64_t wakes) noexcept {
    if (uses_ != 0 && wakes == last_use_) return;
    uses_ = at(wakes) + 1;
    last_use_ = wakes;
  }

  [[nodiscard]] double at(std::uint64_t wakes) const noexcept {
    return uses_ * std::exp2(-static_cast<double>(wakes - last_use_) / half_life);
  }

 private:
  static constexpr double half_life = 32;

  double uses_ = 0;
  std::uint64_t last_use_ = 0;
};

/// About the time that it takes to evict a byte of a tag and bring it back, where a plain copy in
/// one direction takes 1.
inline double return_cost(const TagOptions& options) noexcept {
  constexpr double mapping = 0.05;
  constexpr double packed = 0.75;
  constexpr double disk = 10;
  const bool is_frozen = options.contents == Contents::frozen;
  if (!is_frozen && options.contents != Contents::keep) return mapping;
  const double copies = is_frozen || options.detect_changes ? 1 : 2;
  return mapping +
         copies * (options.pack ? packed : 1) * (options.storage == Storage::disk ? disk : 1);
}

}  // namespace vmm::detail
