#pragma once

// A routing makes PyTorch's allocator take blocks from a pool. While any is open, PyTorch takes it
// for a capture: `empty_cache` and its retry after running out of memory do nothing, and dropping a
// `MemPool` aborts. So vmm's own routings are opened by the allocation that needs them, and can be
// ended at any time. All but the last function need `lock_state()`.

#include <cstdint>
#include <vector>

#include "torch_library.hpp"

namespace vmm::torch {

/// Orders scopes and the routings of others by when they began.
std::uint64_t next_serial();

/// Sends the allocation that this thread makes next to a pool. The state stays locked meanwhile.
class RoutedAllocation {
 public:
  /// The routings of others come first if they began after `scope_serial`: a capture or
  /// a `use_mem_pool` inside a region keeps its own pool.
  RoutedAllocation(int device, PoolId pool, std::uint64_t scope_serial);
  RoutedAllocation(const RoutedAllocation&) = delete;
  RoutedAllocation& operator=(const RoutedAllocation&) = delete;
  ~RoutedAllocation();

  [[nodiscard]] bool was_taken() const noexcept { return taken_; }

 private:
  static bool takes(PoolId pool, Stream stream);

  int device_;
  PoolId pool_;
  std::uint64_t scope_serial_;
  RoutedAllocation* outer_;
  bool taken_ = false;
};

/// Returns whether any was open.
bool end_own_routings();

/// For the routings of others: captures and `use_mem_pool`.
void begin_other_routing(DeviceIndex device, PoolId pool, Filter filter);
void end_other_routing(DeviceIndex device, PoolId pool);
/// The pools of those that are open, oldest first.
[[nodiscard]] std::vector<PoolId> other_pools(int device);

}  // namespace vmm::torch
