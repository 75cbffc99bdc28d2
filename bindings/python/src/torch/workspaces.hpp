#pragma once

// cuBLAS's workspaces. PyTorch makes one at the first product of each thread and stream, in
// whichever pool is in use then, and keeps it in a table for all later products. A graph keeps its
// address. One that lies in a tag would make work outside the tag fault during a pause, so it is
// dropped from the table before anything outside can come to depend on it. PyTorch then makes
// another when it needs one.

#include <functional>
#include <memory>
#include <vector>

#include "torch_library.hpp"

namespace vmm::torch {

/// Finds PyTorch's tables. It is called once, before the rest.
void connect_workspaces(const TorchLibrary& torch);

using WorkspaceTest = std::function<bool(Stream, const DataPtr&)>;

/// Frees the workspaces that `test` accepts, as far as they are not shared.
void drop_workspaces(const WorkspaceTest& test);

/// Keeps workspaces for a graph, even if they are dropped or PyTorch clears its tables.
using WorkspaceShares = std::vector<std::shared_ptr<void>>;
[[nodiscard]] WorkspaceShares share_workspaces(const WorkspaceTest& test);

/// The default stream cannot be captured, so no graph uses its workspaces.
inline bool can_be_captured(Stream stream) noexcept { return stream != nullptr; }

[[nodiscard]] std::vector<const void*> workspace_addresses();

}  // namespace vmm::torch
