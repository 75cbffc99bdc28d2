#pragma once

// The memory of graphs' allocation nodes. An allocation keeps its address and its bytes for as long
// as anything refers to it. What graphs take of a device is counted apart from that.
// All of this needs the driver's lock.

#include <cuda.h>

#include <cstddef>

#include "stand_ins/cuda/driver/graph.hpp"

namespace vmm::cuda_stand_in {

/// Both add the graph's last node.
CUdeviceptr add_allocation_node(CUgraph_st& graph, int device, std::size_t size);
void add_free_node(CUgraph_st& graph, CUdeviceptr address);

/// Takes as much of each device as a launch of the graph needs.
void reserve_graph_memory(const CUgraph_st& graph);

/// Allocates and frees as a launch with these flags of instantiation does.
void run_memory_nodes(const CUgraph_st& graph, unsigned long long flags);

/// The graph's memory stays until the work that the stream has now is done.
void keep_graph_memory_until(const CUgraph_st& graph, const Stream& stream);

/// Frees an allocation that a launch has left. Work before `done` may still use it.
void free_graph_memory(CUdeviceptr address, const Point& done);

}  // namespace vmm::cuda_stand_in
