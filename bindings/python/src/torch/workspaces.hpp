#pragma once

// A cuBLAS workspace that lies in a tag would make products outside the tag fault during a pause,
// and so would a graph that has captured its address. So it is withdrawn from PyTorch before
// anything outside the tag can come to depend on it.

#include "routing.hpp"
#include "tags.hpp"
#include "workspace_tables.hpp"

namespace vmm::torch {

/// Withdraws the device's workspaces that `test` accepts. Any open routing may be a capture's.
inline void withdraw_workspaces_on(int device, const WorkspaceTest& test) {
  const auto is_wanted = [&](Stream stream, const DataPtr& workspace) {
    return workspace.device == device && test(stream, workspace);
  };
  withdraw_workspaces(is_wanted, other_pools(device));
}

inline bool is_tagged_and_capturable(Stream stream, const DataPtr& workspace) {
  return can_be_captured(stream) && tag_around(workspace.device, workspace.data) != nullptr;
}

/// Runs `change`, which begins or ends the routing of a capture or a `use_mem_pool`. The workspaces
/// in tags change with the pool: a capture makes its own, and later ones into that pool reuse them.
template <class Change>
void switch_workspaces(int device, Change change) {
  withdraw_workspaces_on(device, is_tagged_and_capturable);
  change();
  if (const std::vector<PoolId> pools = other_pools(device); !pools.empty()) {
    restore_workspaces(device, pools.back());
  }
}

}  // namespace vmm::torch
