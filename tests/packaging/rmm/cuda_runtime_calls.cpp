// librmm.so has NVIDIA's runtime linked into it, and that does not start on the stand-in for the
// driver. There, this is preloaded to replace the functions of RMM that only wrap a runtime call.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <rmm/cuda_device.hpp>
#include <rmm/version_config.hpp>

// The stand-in has one device.
rmm::cuda_device_id rmm::get_current_cuda_device() { return cuda_device_id{0}; }
rmm::cuda_set_device_raii::cuda_set_device_raii(cuda_device_id device)
    : old_device_{device}, needs_reset_{false} {}
rmm::cuda_set_device_raii::~cuda_set_device_raii() noexcept = default;

#if RMM_VERSION_MAJOR < 26
#include <rmm/cuda_stream_view.hpp>

void rmm::cuda_stream_view::synchronize() const { synchronize_no_throw(); }
void rmm::cuda_stream_view::synchronize_no_throw() const noexcept {
  cudaStreamSynchronize(value());
}
#else
#include <rmm/detail/cuda_memcpy.hpp>

cudaError_t rmm::detail::memcpy_async(void* dst, const void* src, std::size_t count,
                                      cuda::stream_ref stream) {
  return cudaMemcpyAsync(dst, src, count, cudaMemcpyDefault, stream.get());
}
#endif
