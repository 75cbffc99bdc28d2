#pragma once

#include <cuda.h>

#include <cstddef>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {
struct GraphMemory;
}

struct CUgraphNode_st {
  explicit CUgraphNode_st(vmm::cuda_stand_in::Work captured) : work(std::move(captured)) {}

  vmm::cuda_stand_in::Work work;
  vmm::cuda_stand_in::Work check = [] {};  ///< Refuses an instantiation.
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_HOST;
  /// The target and the source of a copy, the target of a fill, or a kernel's parameters.
  std::vector<CUdeviceptr> addresses;
  std::vector<void*> kernel_parameters;  ///< Point to `addresses`, once they have been asked for.
  std::shared_ptr<vmm::cuda_stand_in::GraphMemory> memory;  ///< What it allocates or frees.
  std::shared_ptr<CUgraph_st> child;
};

/// The nodes run one after another, in the order in which they were added. That satisfies every
/// dependency, since a node can depend only on earlier ones.
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::weak_ptr<const void> instance;  ///< Alive while the latest executable graph is.

  CUgraphNode_st& add(CUgraphNodeType type, vmm::cuda_stand_in::Work work = [] {}) {
    CUgraphNode_st& node = nodes.emplace_back(std::move(work));
    node.type = type;
    return node;
  }
};

namespace vmm::cuda_stand_in {

// These need the driver's lock.

CUgraph add_graph(std::shared_ptr<CUgraph_st> graph);

void remove_graph(CUgraph handle);

/// Refuses a handle that is unknown, or was destroyed.
const std::shared_ptr<CUgraph_st>& graph_of(CUgraph handle);

}  // namespace vmm::cuda_stand_in
