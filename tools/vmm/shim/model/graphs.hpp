#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <vector>

#include "shim/model/charge.hpp"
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

  /// Before an upload or a launch. Throws if the graph cannot fit in the limit. Graphs use each
  /// other's memory again. Returns what the driver has yet to reserve, at least.
  std::size_t charge(Device& device, std::size_t bytes) {
    const std::lock_guard lock{mutex_};
    const std::size_t reserved = reserved_on(device);
    const std::size_t needed = std::max(reserved, round_up(bytes, unit));
    Charge& charged = charges_.try_emplace(device.ordinal(), device, 0).first->second;
    charged.mark_staying();
    charged.resize(needed);
    return needed - reserved;
  }

  /// Charges what the driver has reserved for graphs now.
  void follow_driver() {
    const std::lock_guard lock{mutex_};
    for (auto& [ordinal, charge] : charges_) charge.follow(reserved_on(charge.device()));
  }

  /// Gives back what no graph is using. False if there was nothing.
  bool trim(const Device& device) {
    const std::lock_guard lock{mutex_};
    const auto found = charges_.find(device.ordinal());
    if (found == charges_.end()) return false;
    const std::size_t before = reserved_on(device);
    REAL(cuDeviceGraphMemTrim)(device.ordinal());
    const std::size_t after = reserved_on(device);
    found->second.follow(after);
    return after < before;
  }

 private:
  /// As the driver reserves.
  static constexpr std::size_t unit = std::size_t{32} << 20U;

  static std::size_t reserved_on(const Device& device) {
    cuuint64_t bytes = 0;
    REAL(cuDeviceGetGraphMemAttribute)(device.ordinal(), CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                       &bytes);
    return bytes;
  }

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
  std::map<int, Charge> charges_;
};

}  // namespace vmm::run
