#pragma once

// PyTorch's tables of cuBLAS workspaces. It makes one at the first product of each thread and
// stream, in whichever pool is in use then, and keeps it for all later products. No function here
// may be called under `lock_state()`.

#include <functional>
#include <memory>
#include <vector>

#include "torch_library.hpp"

namespace vmm::torch {

/// Finds the tables. It is called once, before the rest.
void connect_workspace_tables(const TorchLibrary& torch);

using WorkspaceTest = std::function<bool(Stream, const DataPtr&)>;

/// The default stream cannot be captured, so no graph uses its workspaces.
inline bool can_be_captured(Stream stream) noexcept { return stream != nullptr; }

/// Hides the workspaces that `test` accepts from PyTorch, which makes others when it needs them.
/// Those that a capture into one of `pools` may have used are set aside, and the rest are freed.
void withdraw_workspaces(const WorkspaceTest& test, const std::vector<PoolId>& pools);

/// Gives PyTorch back the writable workspaces that were set aside with `pool` last in their list.
void restore_workspaces(int device, PoolId pool);

/// Frees the workspaces that were set aside for pools which are no longer in use.
void free_workspaces_of_dead_pools();

/// Keeps workspaces for a graph, even if they are freed here or PyTorch clears its tables.
using WorkspaceShares = std::vector<std::shared_ptr<void>>;
[[nodiscard]] WorkspaceShares share_workspaces(const WorkspaceTest& test);

[[nodiscard]] std::vector<const void*> workspace_addresses();

}  // namespace vmm::torch
