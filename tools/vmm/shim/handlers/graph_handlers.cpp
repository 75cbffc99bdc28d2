// Graphs, for which the driver takes memory of its own.

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

CUresult instantiate_graph(Program& program, const DriverCall& call) {
  const CUresult result = forward_with_room(program, call);
  if (result == CUDA_SUCCESS)
    program.objects.graphs.add(call.result<CUgraphExec>(0), call.get<CUgraph>(1));
  return result;
}

CUresult destroy_executable(Program& program, const DriverCall& call) {
  program.objects.graphs.remove(call.get<CUgraphExec>(0));
  return call.forward();
}

/// It asks for all that its allocations lack at once. Graphs use each other's memory again.
CUresult launch_graph(Program& program, const DriverCall& call) try {
  return forward_with_room(program, call);
} catch (const Shortage&) {
  for (const auto [ordinal, bytes] : program.objects.graphs.demands_of(call.get<CUgraphExec>(0))) {
    cuuint64_t reserved = 0;
    REAL(cuDeviceGetGraphMemAttribute)(ordinal, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &reserved);
    const std::size_t lacking = excess(bytes, reserved);
    if (lacking > program.device(ordinal).free_bytes()) throw Shortage{ordinal, lacking};
  }
  throw;
}

}  // namespace

Handlers graph_handlers() {
  return {{"cuGraphInstantiate*", instantiate_graph},
          {"cuGraphExecDestroy", destroy_executable},
          {"cuGraphLaunch", launch_graph},
          {"cuGraphUpload", launch_graph}};
}

}  // namespace vmm::run
