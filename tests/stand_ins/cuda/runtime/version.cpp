// The only file that is compiled again for each major version of the runtime.

#include <cuda_runtime_api.h>

extern "C" cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = VMM_RUNTIME_VERSION;
  return cudaSuccess;
}
