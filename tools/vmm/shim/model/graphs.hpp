#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <vector>

#include "shim/cuda_libraries.hpp"
#include "shim/model/ranges.hpp"

namespace vmm::run {

/// The executable graphs that allocate. Their memory is the driver's, which takes it at an upload
/// or a launch, and does not say how much it lacked. It is thread-safe.
class Graphs {
 public:
  struct Demand {
    int device = 0;
    std::size_t bytes = 0;
  };

  void add(CUgraphExec executable, CUgraph graph) {
    std::map<int, RangeSet> addresses;
    collect(graph, addresses);
    std::vector<Demand> demands;
    for (const auto& [device, ranges] : addresses) {
      demands.push_back({device});
      for (const auto& [start, size] : ranges.all()) demands.back().bytes += size;
    }
    if (demands.empty()) return remove(executable);
    const std::lock_guard lock{mutex_};
    demands_[executable] = demands;
  }

  void remove(CUgraphExec executable) {
    const std::lock_guard lock{mutex_};
    demands_.erase(executable);
  }

  /// One for each device that it allocates on.
  [[nodiscard]] std::vector<Demand> demands_of(CUgraphExec executable) const {
    const std::lock_guard lock{mutex_};
    const auto found = demands_.find(executable);
    return found != demands_.end() ? found->second : std::vector<Demand>{};
  }

 private:
  /// Allocations that follow one another have the same addresses, and need their memory once.
  static void collect(CUgraph graph, std::map<int, RangeSet>& addresses) {
    std::size_t count = 0;
    if (REAL(cuGraphGetNodes)(graph, nullptr, &count) != CUDA_SUCCESS || count == 0) return;
    std::vector<CUgraphNode> nodes(count);
    if (REAL(cuGraphGetNodes)(graph, nodes.data(), &count) != CUDA_SUCCESS) return;
    for (CUgraphNode node : nodes) {
      CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
      REAL(cuGraphNodeGetType)(node, &type);
      if (CUgraph child = nullptr;
          type == CU_GRAPH_NODE_TYPE_GRAPH &&
          REAL(cuGraphChildGraphNodeGetGraph)(node, &child) == CUDA_SUCCESS) {
        collect(child, addresses);
      }
      if (type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) continue;
      CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
      if (REAL(cuGraphMemAllocNodeGetParams)(node, &allocation) != CUDA_SUCCESS) continue;
      RangeSet& ranges = addresses[allocation.poolProps.location.id];
      ranges.remove({allocation.dptr, allocation.bytesize});
      ranges.add(Range{allocation.dptr, allocation.bytesize});
    }
  }

  mutable std::mutex mutex_;
  std::map<CUgraphExec, std::vector<Demand>> demands_;
};

}  // namespace vmm::run
