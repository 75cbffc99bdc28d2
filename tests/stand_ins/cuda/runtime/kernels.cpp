// Compiled kernels. A launch takes its place in a stream or a capture, and computes nothing.

#include <cstddef>
#include <iterator>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "stand_ins/cuda/controls.hpp"
#include "stand_ins/cuda/runtime/call.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// What stands between `<<<` and `>>>`.
thread_local cudaLaunchConfig_t pushed_configuration;

/// PyTorch's kernels for dense elementwise operations, such as `fill_` and `add`, each with its
/// number of tensors. Their third argument is an array of the tensors' addresses, output first.
struct ElementwiseKernels {
  std::mutex mutex;
  std::unordered_map<const void*, std::size_t> tensor_counts;
};

ElementwiseKernels& elementwise_kernels() {
  static auto* const kernels = new ElementwiseKernels;
  return *kernels;
}

void register_kernel(const void* function, std::string_view mangled_name) {
  constexpr std::string_view array_type = "St5arrayIPcLm";  // std::array<char*, N>, up to the N.
  if (!mangled_name.starts_with("_ZN2at6native29vectorized_elementwise_kernel")) return;
  const std::size_t found = mangled_name.rfind(array_type);
  if (found == std::string_view::npos) return;
  const char digit = mangled_name.at(found + array_type.size());
  const std::lock_guard lock{elementwise_kernels().mutex};
  elementwise_kernels().tensor_counts[function] = static_cast<std::size_t>(digit - '0');
}

CudaStandInKernel memory_of_kernel(const void* function, void** arguments) {
  CudaStandInKernel kernel{};
  const std::lock_guard lock{elementwise_kernels().mutex};
  const auto found = elementwise_kernels().tensor_counts.find(function);
  if (found == elementwise_kernels().tensor_counts.end()) return kernel;
  const auto* tensors = static_cast<const char* const*>(arguments[2]);
  kernel.output = {tensors[0], 1};
  for (std::size_t i = 1; i < found->second && i <= std::size(kernel.inputs); ++i) {
    kernel.inputs[i - 1] = {tensors[i], 1};
  }
  return kernel;
}

cudaError_t launch_kernel(const void* function, void** arguments, cudaStream_t stream) {
  const CudaStandInKernel kernel = memory_of_kernel(function, arguments);
  return call_in_context(launch_on_stand_in, &kernel, stream);
}

}  // namespace

extern "C" {

// The code that nvcc generates calls these.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** /*binary*/, const void* function, const char* mangled_name) {
  register_kernel(function, mangled_name);
}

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

cudaError_t __cudaLaunchKernel(const void* function, dim3 /*grid*/, dim3 /*block*/,
                               void** arguments, std::size_t /*shared_bytes*/,
                               cudaStream_t stream) {
  return launch_kernel(function, arguments, stream);
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

cudaError_t cudaLaunchKernel(const void* function, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  return launch_kernel(function, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function,
                                void** arguments) {
  return launch_kernel(function, arguments, configuration->stream);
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
