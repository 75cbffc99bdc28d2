// The nodes of a graph. The handle of a kernel node's function is the node itself.

#include <algorithm>
#include <cstddef>

#include "stand_ins/cuda/driver/graph.hpp"

namespace vmm::cuda_stand_in {
extern "C" {

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, std::size_t* count) {
  return serve([&] {
    require(count != nullptr && graph_of(graph));
    *count = nodes != nullptr ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
    for (std::size_t i = 0; nodes != nullptr && i < *count; ++i) nodes[i] = &graph->nodes[i];
  });
}

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                             std::size_t /*count*/) {
  return serve([&] {
    require(node != nullptr);
    *node = &graph_of(graph)->add(CU_GRAPH_NODE_TYPE_EMPTY);
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return serve([&] { *type = node->type; });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* copy) {
  return serve([&] {
    require(node->type == CU_GRAPH_NODE_TYPE_MEMCPY);
    *copy = {};
    copy->dstDevice = node->addresses.at(0);
    copy->srcDevice = node->addresses.at(1);
  });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* fill) {
  return serve([&] {
    require(node->type == CU_GRAPH_NODE_TYPE_MEMSET);
    *fill = {};
    fill->dst = node->addresses.at(0);
  });
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* launch) {
  return serve([&] {
    require(node->type == CU_GRAPH_NODE_TYPE_KERNEL);
    node->kernel_parameters.clear();
    for (CUdeviceptr& address : node->addresses) node->kernel_parameters.push_back(&address);
    *launch = {};
    launch->func = reinterpret_cast<CUfunction>(node);
    launch->kernelParams = node->kernel_parameters.data();
  });
}

CUresult cuFuncGetParamInfo(CUfunction function, std::size_t index, std::size_t* offset,
                            std::size_t* size) {
  return serve([&] {
    require(index < reinterpret_cast<CUgraphNode>(function)->addresses.size());
    *offset = index * sizeof(CUdeviceptr);
    *size = sizeof(CUdeviceptr);
  });
}

/// No node has a `CUkernel`.
CUresult cuKernelGetParamInfo(CUkernel /*kernel*/, std::size_t /*index*/, std::size_t* /*offset*/,
                              std::size_t* /*size*/) {
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* graph) {
  return serve([&] {
    require(node != nullptr && node->child != nullptr);
    store(graph, node->child.get());
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
