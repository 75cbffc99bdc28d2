// Kernels, host functions and operations on one word. Each checks its memory when it runs, which
// for a graph is at every launch.

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "stand_ins/cuda/controls.hpp"
#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

using Use = AddressSpace::Use;

constexpr std::size_t workspace_stride = 64_KiB;

Use use_of(CudaStandInRange range, Access access) {
  return {detail::address_of(range.data), range.size, access};
}

void run_kernel(const CudaStandInKernel& kernel) {
  for (const CudaStandInRange& input : kernel.inputs) {
    address_space().access({use_of(input, Access::read)});
  }
  const Use workspace = use_of(kernel.workspace, Access::read_write);
  address_space().access({use_of(kernel.output, Access::read_write), workspace}, [&] {
    for (std::size_t offset = 0; offset < workspace.size; offset += workspace_stride) {
      *pointer_to(workspace.address + offset) = std::byte{0xff};
    }
  });
}

std::vector<CUdeviceptr> parameters_of(const CudaStandInKernel& kernel) {
  std::vector<CUdeviceptr> addresses{detail::address_of(kernel.output.data),
                                     detail::address_of(kernel.workspace.data)};
  for (const CudaStandInRange& input : kernel.inputs) {
    addresses.push_back(detail::address_of(input.data));
  }
  return addresses;
}

void require_word(CUdeviceptr address) {
  require(address % sizeof(cuuint32_t) == 0);
  require(allocation_at(address) != nullptr || address_space().mapping_at(address) != nullptr);
}

std::atomic_ref<cuuint32_t> word_at(CUdeviceptr address) {
  return std::atomic_ref{*reinterpret_cast<cuuint32_t*>(address)};
}

bool has_word_reached(CUdeviceptr address, cuuint32_t value, unsigned condition) {
  cuuint32_t word = 0;
  address_space().access({{address, sizeof word, Access::read}}, [&] { word = word_at(address); });
  switch (condition) {
    case CU_STREAM_WAIT_VALUE_GEQ: return static_cast<std::int32_t>(word - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return word == value;
    case CU_STREAM_WAIT_VALUE_AND: return (word & value) != 0;
    default: return ~(word | value) != 0;
  }
}

Work as_host_function(const CUctx_st& context, Work function) {
  return [turn = context.host_function_turn, function = std::move(function)] {
    const std::lock_guard lock{*turn};
    this_thread().is_in_host_function = true;
    function();
    this_thread().is_in_host_function = false;
  };
}

}  // namespace

extern "C" {

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  return serve([&] {
    require(function != nullptr);
    Stream& stream = stream_of(handle);
    submit(stream, as_host_function(*stream.context, [=] { function(argument); }));
  });
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback function, void* argument,
                             unsigned flags) {
  return serve([&] {
    require(function != nullptr && flags == 0);
    Stream& stream = stream_of(handle);
    if (stream.capture) stream.capture->invalidate();
    submit(stream,
           as_host_function(*stream.context, [=] { function(handle, CUDA_SUCCESS, argument); }));
  });
}

CUresult cuGraphAddHostNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                            std::size_t /*count*/, const CUDA_HOST_NODE_PARAMS* parameters) {
  return serve([&] {
    require(node != nullptr && parameters != nullptr && parameters->fn != nullptr);
    *node = &graph_of(graph)->add(
        CU_GRAPH_NODE_TYPE_HOST,
        as_host_function(current_context(), [call = *parameters] { call.fn(call.userData); }));
  });
}

CUresult cuStreamWaitValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  return serve([&] {
    require_word(address);
    require(flags <= CU_STREAM_WAIT_VALUE_NOR);
    submit(stream_of(handle), [=] {
      while (!has_word_reached(address, value, flags)) ::usleep(500);
    });
    describe_last_node(stream_of(handle), CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, {address});
  });
}

CUresult cuStreamWriteValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  return serve([&] {
    require_word(address);
    require(flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER);
    submit(stream_of(handle), [=] {
      address_space().access({{address, sizeof value, Access::read_write}},
                             [&] { word_at(address) = value; });
    });
    describe_last_node(stream_of(handle), CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, {address});
  });
}

CUresult cuda_stand_in_launch(const CudaStandInKernel* kernel, CUstream handle) {
  return serve([&] {
    submit(stream_of(handle), [copy = *kernel] { run_kernel(copy); });
    describe_last_node(stream_of(handle), CU_GRAPH_NODE_TYPE_KERNEL, parameters_of(*kernel));
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
