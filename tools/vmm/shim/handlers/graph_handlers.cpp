// Graphs, for which the driver takes memory of its own.

#include <vector>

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

/// It asks for all that its allocations lack at once.
CUresult launch_graph(Program& program, const DriverCall& call) {
  Graphs& graphs = program.objects.graphs;
  const std::vector<Graphs::Demand> demands = graphs.demands_of(call.get<CUgraphExec>(0));
  if (demands.empty()) return forward_with_room(program, call);
  const AtEnd follow{[&] { graphs.follow_driver(); }};
  for (const Graphs::Demand& demand : demands) {
    Device& device = program.device(demand.device);
    program.objects.with_room(device, demand.bytes, [&] { graphs.charge(device, demand.bytes); });
  }
  try {
    return forward_with_room(program, call);
  } catch (const Shortage&) {
    for (const Graphs::Demand& demand : demands) {
      Device& device = program.device(demand.device);
      const std::size_t lacking = graphs.charge(device, demand.bytes);
      if (lacking > device.free_bytes()) throw Shortage{demand.device, lacking};
    }
    throw;
  }
}

CUresult trim_graph_memory(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.graphs.follow_driver();
  return CUDA_SUCCESS;
}

}  // namespace

Handlers graph_handlers() {
  return {{"cuGraphInstantiate*", instantiate_graph},
          {"cuGraphExecDestroy", destroy_executable},
          {"cuDeviceGraphMemTrim", trim_graph_memory},
          {"cuGraphLaunch", launch_graph},
          {"cuGraphUpload", launch_graph}};
}

}  // namespace vmm::run
