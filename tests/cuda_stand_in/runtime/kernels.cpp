// Compiled kernels. A launch takes its place in a stream or a capture, and touches no memory.

#include <cstddef>

#include "cuda_stand_in/controls.hpp"
#include "cuda_stand_in/runtime/call.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// What stands between `<<<` and `>>>`.
thread_local cudaLaunchConfig_t pushed_configuration;

cudaError_t launch_empty_kernel(cudaStream_t stream) {
  const CudaStandInKernel kernel{};
  return call_in_context(cuda_stand_in_launch, &kernel, stream);
}

}  // namespace

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): the code that nvcc generates calls these.

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed_configuration.gridDim;
  *block = pushed_configuration.blockDim;
  *shared_bytes = pushed_configuration.dynamicSmemBytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* /*kernel*/, dim3 /*grid*/, dim3 /*block*/,
                               void** /*arguments*/, std::size_t /*shared_bytes*/,
                               cudaStream_t stream) {
  return launch_empty_kernel(stream);
}

// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaLaunchKernel(const void* /*function*/, dim3 /*grid*/, dim3 /*block*/,
                             void** /*arguments*/, std::size_t /*shared_bytes*/,
                             cudaStream_t stream) {
  return launch_empty_kernel(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* /*function*/,
                                void** /*arguments*/) {
  return launch_empty_kernel(configuration->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*function*/, cudaFuncAttribute /*attribute*/,
                                 int /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*function*/,
                                                                   int /*block_size*/,
                                                                   std::size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  *blocks = 1;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
