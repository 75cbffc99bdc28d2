// Graphs and executable graphs.

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/graph.hpp"
#include "stand_ins/cuda/driver/graph_memory.hpp"

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  std::shared_ptr<const vmm::cuda_stand_in::Work> work;  ///< Holds no memory nodes.
  unsigned long long flags = 0;
  bool has_memory = false;
};

namespace vmm::cuda_stand_in {
namespace {

auto& all_graphs() { return immortal<std::map<CUgraph, std::shared_ptr<CUgraph_st>>>(); }
auto& all_executables() {
  return immortal<std::map<CUgraphExec, std::unique_ptr<CUgraphExec_st>>>();
}

const CUgraphExec_st& executable_of(CUgraphExec handle) {
  require(all_executables().contains(handle));
  return *handle;
}

bool has_memory_nodes(const CUgraph_st& graph) {
  return std::ranges::any_of(graph.nodes, [](const auto& node) { return node.memory != nullptr; });
}

Work work_of(const CUgraph_st& graph) {
  std::vector<Work> steps;
  steps.reserve(graph.nodes.size());
  for (const CUgraphNode_st& node : graph.nodes) steps.push_back(node.work);
  return [steps = std::move(steps)] {
    for (const Work& step : steps) step();
  };
}

}  // namespace

CUgraph add_graph(std::shared_ptr<CUgraph_st> graph) {
  CUgraph handle = graph.get();
  all_graphs()[handle] = std::move(graph);
  return handle;
}

void remove_graph(CUgraph handle) { require(all_graphs().erase(handle) == 1); }

const std::shared_ptr<CUgraph_st>& graph_of(CUgraph handle) {
  require(all_graphs().contains(handle));
  return all_graphs().at(handle);
}

extern "C" {

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return serve([&] {
    require(graph != nullptr && flags == 0);
    *graph = add_graph(std::make_shared<CUgraph_st>());
  });
}

CUresult cuGraphClone(CUgraph* clone, CUgraph graph) {
  return serve([&] {
    require(clone != nullptr);
    require(!has_memory_nodes(*graph_of(graph)), CUDA_ERROR_NOT_SUPPORTED);
    *clone = add_graph(std::make_shared<CUgraph_st>(*graph));
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve([&] { remove_graph(graph); });
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                                  std::size_t /*count*/, CUgraph child) {
  return serve([&] {
    require(node != nullptr);
    require(!has_memory_nodes(*graph_of(child)), CUDA_ERROR_NOT_SUPPORTED);
    *node = &graph_of(graph)->add(CU_GRAPH_NODE_TYPE_GRAPH, work_of(*child));
    (*node)->child = graph_of(add_graph(std::make_shared<CUgraph_st>(*child)));
  });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return serve([&] {
    require_capture_mode_allows();
    current_context();
    require(executable != nullptr && flags < 2 * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    require(!has_memory_nodes(*graph_of(graph)) || graph->instance.expired(),
            CUDA_ERROR_NOT_SUPPORTED);
    for (const CUgraphNode_st& node : graph->nodes) node.check();
    auto made = std::make_unique<CUgraphExec_st>(
        CUgraphExec_st{std::make_shared<CUgraph_st>(*graph),
                       std::make_shared<Work>(work_of(*graph)), flags, has_memory_nodes(*graph)});
    graph->instance = made->graph;
    *executable = made.get();
    all_executables()[*executable] = std::move(made);
  });
}

CUresult cuGraphInstantiateWithParams(CUgraphExec* executable, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  if (parameters == nullptr) return CUDA_ERROR_INVALID_VALUE;
  CUresult result = cuGraphInstantiate(executable, graph, parameters->flags);
  if (result == CUDA_SUCCESS && (parameters->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0) {
    result = cuGraphUpload(*executable, parameters->hUploadStream);
  }
  parameters->hErrNode_out = nullptr;
  parameters->result_out =
      result == CUDA_SUCCESS ? CUDA_GRAPH_INSTANTIATE_SUCCESS : CUDA_GRAPH_INSTANTIATE_ERROR;
  return result;
}

CUresult cuGraphExecGetFlags(CUgraphExec executable, cuuint64_t* flags) {
  return serve([&] { store(flags, executable_of(executable).flags); });
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  return serve([&] {
    stream_of(stream);
    reserve_graph_memory(*executable_of(executable).graph);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  return serve([&] {
    const CUgraphExec_st& executable = executable_of(handle);
    Stream& target = stream_of(stream);
    if (target.capture) target.capture->invalidate();
    if (executable.has_memory) run_memory_nodes(*executable.graph, executable.flags);
    submit(target, [work = executable.work] { (*work)(); });
    if (executable.has_memory) keep_graph_memory_until(*executable.graph, target);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve([&] { require(all_executables().erase(executable) == 1); });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
