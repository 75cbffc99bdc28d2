#include "stand_ins/cuda/driver/graph_memory.hpp"

#include <algorithm>
#include <map>
#include <memory>

#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/pool.hpp"

namespace vmm::cuda_stand_in {

struct GraphMemory {
  CUdeviceptr address = 0;
  std::size_t size = 0;
  int device = 0;
  bool is_freed_by_own_graph = false;
  Point last_use = {};

  [[nodiscard]] std::size_t footprint() const { return round_up(size, allocation_alignment); }
  [[nodiscard]] bool is_allocated() const { return allocations().at(address).is_live; }
  void set_allocated(bool is_live) const { allocations().at(address).is_live = is_live; }
};

namespace {

auto& graph_allocations() {
  return immortal<std::map<CUdeviceptr, std::shared_ptr<GraphMemory>>>();
}

Statistic& reserved_for_graphs(int device) {
  require_device(device);
  return immortal<std::map<int, Statistic>>()[device];
}

template <class Predicate>
std::size_t graph_bytes(int device, Predicate counts) {
  std::size_t bytes = 0;
  for (const auto& [address, memory] : graph_allocations()) {
    if (memory->device == device && counts(*memory)) bytes += memory->footprint();
  }
  return bytes;
}

bool allocates(const CUgraph_st& graph, const GraphMemory& memory) {
  return std::ranges::any_of(graph.nodes, [&](const CUgraphNode_st& node) {
    return node.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && node.memory.get() == &memory;
  });
}

/// The most that is allocated on the device at any point of a launch.
std::size_t peak_of_launch(const CUgraph_st& graph, int device) {
  Statistic bytes;
  bytes.set(graph_bytes(device, [&](const GraphMemory& memory) {
    return memory.is_allocated() && !allocates(graph, memory);
  }));
  for (const CUgraphNode_st& node : graph.nodes) {
    if (node.memory == nullptr || node.memory->device != device) continue;
    const std::size_t size = node.memory->footprint();
    bytes.set(node.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC
                  ? bytes.current + size
                  : bytes.current - std::min(size, bytes.current));
  }
  return bytes.high;
}

void drop_unreachable_graph_memory() {
  std::erase_if(graph_allocations(), [](const auto& entry) {
    const auto& [address, memory] = entry;
    if (memory.use_count() > 1 || memory->is_allocated() || !memory->last_use.is_reached()) {
      return false;
    }
    allocations().erase(address);
    unmap_around(address);
    return true;
  });
}

}  // namespace

CUdeviceptr add_allocation_node(CUgraph_st& graph, int device, std::size_t size) {
  require(size != 0 && device != on_host);
  require(size <= 2 * settings().capacity, CUDA_ERROR_OUT_OF_MEMORY);
  drop_unreachable_graph_memory();
  const auto memory = std::make_shared<GraphMemory>(GraphMemory{.size = size, .device = device});
  memory->address = map_anywhere(std::make_shared<PhysicalMemory>(
      device, set_pages_aside(round_up(size, granularity)), PhysicalMemory::Cost::nothing));
  allocations()[memory->address] = {
      .kind = Allocation::Kind::graph, .size = size, .device = device, .is_live = false};
  graph.add(CU_GRAPH_NODE_TYPE_MEM_ALLOC).memory = graph_allocations()[memory->address] = memory;
  return memory->address;
}

void add_free_node(CUgraph_st& graph, CUdeviceptr address) {
  require(graph_allocations().contains(address));
  const std::shared_ptr<GraphMemory>& memory = graph_allocations().at(address);
  require(!memory->is_freed_by_own_graph);
  require(std::ranges::none_of(graph.nodes, [&](const CUgraphNode_st& node) {
    return node.type == CU_GRAPH_NODE_TYPE_MEM_FREE && node.memory == memory;
  }));
  memory->is_freed_by_own_graph = allocates(graph, *memory);
  graph.add(CU_GRAPH_NODE_TYPE_MEM_FREE).memory = memory;
}

void reserve_graph_memory(const CUgraph_st& graph) {
  for (int device = 0; device < settings().device_count; ++device) {
    Statistic& reserved = reserved_for_graphs(device);
    const std::size_t needed = round_up(peak_of_launch(graph, device), pool_chunk_size);
    if (needed <= reserved.current) continue;
    capacity().take(device, needed - reserved.current);
    reserved.set(needed);
  }
}

void run_memory_nodes(const CUgraph_st& graph, unsigned long long flags) {
  const bool frees_first = (flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0;
  for (const CUgraphNode_st& node : graph.nodes) {
    if (node.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
      require(frees_first || !node.memory->is_allocated());
    } else if (node.type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
      require(node.memory->is_freed_by_own_graph || node.memory->is_allocated());
    }
  }
  reserve_graph_memory(graph);
  for (const CUgraphNode_st& node : graph.nodes) {
    if (node.memory) node.memory->set_allocated(node.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC);
  }
}

void keep_graph_memory_until(const CUgraph_st& graph, const Stream& stream) {
  for (const CUgraphNode_st& node : graph.nodes) {
    if (node.memory) node.memory->last_use = stream.end();
  }
}

void free_graph_memory(CUdeviceptr address, const Point& done) {
  GraphMemory& memory = *graph_allocations().at(address);
  require(memory.is_allocated());
  memory.set_allocated(false);
  if (done.queue) memory.last_use = done;
}

extern "C" {

CUresult cuGraphAddMemAllocNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                                std::size_t /*count*/, CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  return serve([&] {
    require(node != nullptr && parameters != nullptr);
    const CUmemPoolProps& properties = parameters->poolProps;
    require(properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    require(properties.handleTypes == CU_MEM_HANDLE_TYPE_NONE, CUDA_ERROR_NOT_SUPPORTED);
    const int device = device_at(properties.location, CUDA_ERROR_INVALID_VALUE);
    parameters->dptr = add_allocation_node(*graph_of(graph), device, parameters->bytesize);
    *node = &graph->nodes.back();
  });
}

CUresult cuGraphAddMemFreeNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                               std::size_t /*count*/, CUdeviceptr address) {
  return serve([&] {
    require(node != nullptr);
    add_free_node(*graph_of(graph), address);
    *node = &graph->nodes.back();
  });
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  return serve([&] {
    require(node != nullptr && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && parameters != nullptr);
    *parameters = {};
    parameters->poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    parameters->poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, node->memory->device};
    parameters->bytesize = node->memory->size;
    parameters->dptr = node->memory->address;
  });
}

CUresult cuGraphMemFreeNodeGetParams(CUgraphNode node, CUdeviceptr* address) {
  return serve([&] {
    require(node != nullptr && node->type == CU_GRAPH_NODE_TYPE_MEM_FREE);
    store(address, node->memory->address);
  });
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
  return serve([&] {
    Statistic& reserved = reserved_for_graphs(device);
    drop_unreachable_graph_memory();
    const std::size_t in_use = graph_bytes(device, [](const GraphMemory& memory) {
      return memory.is_allocated() || !memory.last_use.is_reached();
    });
    const std::size_t kept = std::min(round_up(in_use, pool_chunk_size), reserved.current);
    capacity().give_back(device, reserved.current - kept);
    reserved.set(kept);
  });
}

/// Memory counts as used for as long as it is reserved.
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void* value) {
  return serve([&] {
    const Statistic& reserved = reserved_for_graphs(device);
    require(attribute <= CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH);
    const bool is_high = attribute == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH ||
                         attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH;
    store(static_cast<cuuint64_t*>(value), is_high ? reserved.high : reserved.current);
  });
}

CUresult cuDeviceSetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void* value) {
  return serve([&] {
    Statistic& reserved = reserved_for_graphs(device);
    require(attribute == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH ||
            attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH);
    require(value != nullptr && *static_cast<cuuint64_t*>(value) == 0);
    reserved.high = reserved.current;
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
