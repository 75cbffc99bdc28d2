// Copies, fills, kernels and host functions. Each checks its memory when it runs, which for a
// graph is at every launch. Copies and fills are also refused at once, as invalid.

#include <cstring>
#include <vector>

#include "cuda_stand_in/controls.hpp"
#include "cuda_stand_in/driver/address_space.hpp"
#include "cuda_stand_in/driver/captures.hpp"
#include "cuda_stand_in/driver/pinned_memory.hpp"
#include "cuda_stand_in/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

using Use = AddressSpace::Use;

constexpr std::size_t largest_staged_copy = 64_KiB;
constexpr std::size_t workspace_stride = 64_KiB;

void require_accessible(const Use& use) {
  require_no_fault();
  try {
    address_space().access({use});
  } catch (const Error&) {
    refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

bool is_pageable(const Use& use) {
  return !address_space().contains(use.address) && !is_pinned(use.address, use.size);
}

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

}  // namespace

extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream handle) {
  return serve([&](DriverLock& lock) {
    Stream& stream = stream_of(handle);
    if (size == 0) return;
    const Use target{to, size, Access::read_write};
    const Use source{from, size, Access::read};
    require_accessible(target);
    require_accessible(source);
    const bool to_pageable = is_pageable(target);
    const bool from_pageable = is_pageable(source);

    // The caller may use pageable memory again as soon as this returns.
    if (from_pageable && !to_pageable && !stream.capture && size <= largest_staged_copy) {
      submit(stream, [=, staged = std::vector(pointer_to(from), pointer_to(from + size))] {
        address_space().access({target}, [&] { std::memcpy(pointer_to(to), staged.data(), size); });
      });
      return;
    }
    submit(stream, [=] {
      address_space().access({target, source},
                             [&] { std::memmove(pointer_to(to), pointer_to(from), size); });
    });
    describe_last_node(stream, CU_GRAPH_NODE_TYPE_MEMCPY, {to, from});
    if ((from_pageable || to_pageable) && !stream.capture) wait_for({stream.end()}, lock);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t size, CUstream handle) {
  return serve([&] {
    const Use target{to, size, Access::read_write};
    require_accessible(target);
    require(size == 0 || !is_pageable(target));
    submit(stream_of(handle), [=] {
      address_space().access({target}, [&] { std::memset(pointer_to(to), value, size); });
    });
    describe_last_node(stream_of(handle), CU_GRAPH_NODE_TYPE_MEMSET, {to});
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  return serve([&] { submit(stream_of(handle), [=] { function(argument); }); });
}

CUresult cuda_stand_in_launch(const CudaStandInKernel* kernel, CUstream handle) {
  return serve([&] {
    submit(stream_of(handle), [copy = *kernel] { run_kernel(copy); });
    describe_last_node(stream_of(handle), CU_GRAPH_NODE_TYPE_KERNEL, parameters_of(*kernel));
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
