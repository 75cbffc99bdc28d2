// The only file that needs a CUDA or HIP compiler.

#include "vmm/coding/gpu_kernels.cuh"

namespace vmm::c {

Kernels built_in_kernels() { return gpu_kernels(); }

}  // namespace vmm::c
