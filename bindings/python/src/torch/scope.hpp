#pragma once

// A scope is one `with` block that says where tensors go.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_set>

#include "pools.hpp"

namespace vmm::torch {

/// The per-thread settings of a library that interposes `cudaMalloc`, which apply while the scope
/// does. Whoever opens the scope supplies them, and the functions that use them.
struct ThreadSettings {
  /// Exchanges the thread's settings with `values`.
  void (*exchange)(void* values) = nullptr;
  /// The tag that the thread's settings name now, which a program can change. Null for none.
  const char* (*tag)(int device) = nullptr;
  std::string values;  ///< Opaque bytes.
  /// The library is preloaded, so its settings hold on every device.
  bool cover_all_devices = false;
};

struct Scope {
  enum class Kind {
    region,   ///< Tensors come from the pools of `tag`.
    capture,  ///< The same for what the graph's own routing leaves. Its new segments are in `tag`.
    plain,    ///< Tensors come from pools of plain memory, which are retired at the end.
    none,     ///< As if no scope were open.
  };
  enum class Threads { own_and_report_others, own, all };

  Kind kind = Kind::none;
  int device = 0;
  std::string tag;
  Threads threads = Threads::own;
  /// It holds only for the task that entered it, and for the tasks which that one starts.
  bool follows_task = false;
  /// It began inside a capture, so that graph will use its blocks even once they are free.
  bool inside_capture = false;
  /// A pool that is made, unless it exists, and kept while the scope is open.
  std::optional<PoolId> graph_pool;
  ThreadSettings settings;
  /// With `keep`, its tensors keep their contents although the tag discards them.
  std::atomic<Marking> marking = Marking::none;

  // The rest is set once it is open, and is under `lock_state()`.
  std::uint64_t serial = 0;
  bool is_open = false;
  std::thread::id thread;
  std::optional<Pools> own_pools;
  Pools* pools = nullptr;
  /// The sizes of the segments of plain memory that were made for it, by address.
  std::map<std::uintptr_t, std::size_t> plain_segments;
  /// Blocks that were handed out meanwhile, and may lie outside `tag`.
  std::unordered_set<const void*> possible_escapes;
};

/// What the open scopes mean for one allocation.
struct Destination {
  int device = 0;                  ///< The current one, if any scope is open.
  std::shared_ptr<Scope> scope;    ///< The one that applies. Null if none does.
  Pools* pools = nullptr;          ///< Null to leave the choice of pool to PyTorch.
  std::uint64_t scope_serial = 0;  ///< See `RoutedAllocation`.
  const char* tag = nullptr;       ///< For a new segment of those pools. Null for plain memory.
  std::shared_ptr<Scope> capture;  ///< Another thread's, which this one may be working for.
};

/// Makes it the innermost scope of this thread. Its `serial` is set already.
void open_scope(const std::shared_ptr<Scope>& scope);
/// Scopes can be closed in any order, and on any thread.
void close_scope(const std::shared_ptr<Scope>& scope);
[[nodiscard]] bool is_scope_open(std::uint64_t serial);

/// For a tag that is about to stop keeping its contents: the scopes that are open go on keeping
/// theirs. It needs `lock_state()`.
void keep_contents_of_open_scopes(int device, std::string_view tag);

[[nodiscard]] Destination find_destination();

/// Tells the open scopes of a block that was handed out. `was_routed` says whether it came from the
/// destination's pools.
void note_block(const Destination& destination, const DataPtr& block, std::size_t size,
                bool was_routed);

}  // namespace vmm::torch
