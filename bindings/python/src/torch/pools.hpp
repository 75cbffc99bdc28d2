#pragma once

// The pools of PyTorch's allocator that vmm makes. Every function needs `lock_state()`.

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "torch_library.hpp"

namespace vmm::torch {

/// vmm numbers its pools far above those that PyTorch numbers. Those from here on are the pools of
/// tags, whose free blocks hold nothing.
inline constexpr unsigned long long first_tag_pool = 1ULL << 62U;
/// Those from here on serve one scope, or the regions inside captures. A graph may still be using
/// their free blocks.
inline constexpr unsigned long long first_scope_pool = 1ULL << 61U;

/// The largest tensor that PyTorch puts in a small segment.
inline constexpr std::size_t largest_small_size = std::size_t{1} << 20U;

/// A pool for small tensors and one for large ones. PyTorch never puts both kinds in one segment,
/// so this costs nothing, and one can be retired without stranding the free blocks of the other.
class Pools {
 public:
  Pools(int device, unsigned long long first_id) noexcept : device_(device), first_id_(first_id) {}

  /// Makes the pool at first use, and again after it was retired.
  PoolId for_size(std::size_t size);

  [[nodiscard]] std::vector<PoolId> ids() const;

  /// PyTorch frees a pool's empty segments only once nothing can be allocated from it any more.
  void retire(PoolId id);
  void retire_all();

 private:
  int device_;
  unsigned long long first_id_;
  std::array<std::optional<PoolId>, 2> ids_;
};

/// The mark that new segments get. Those with different marks are in different pools.
enum class Marking { none, keep };

/// They last as long as the process, and all threads share them.
Pools& pools_of_tag(int device, std::string_view tag, Marking marking = Marking::none);

/// For a region inside the captures that are in progress. Their graphs use its blocks even once
/// those are free, so these pools serve nothing else, and last as long as the graphs' own.
Pools& pools_inside_capture(int device, std::string_view tag);
void retire_pools_of_dead_graphs();

/// Whether any region has been entered.
[[nodiscard]] bool has_tag_pools();
/// The pools of tags that are not retired, and whether a capture forbids freeing their segments.
std::vector<std::pair<PoolId, bool>> current_tag_pools();
/// Those that are not retired.
std::vector<PoolId> tag_pools_with(Marking marking);
void retire_tag_pool(PoolId id);

}  // namespace vmm::torch
