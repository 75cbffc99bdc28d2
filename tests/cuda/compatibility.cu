// The promised names that need CUDA. Compiling this file is the test.

#include "vmm/interop/cuda_resource.hpp"

#include "compatibility/names.hpp"
#include "vmm/backend/cuda.hpp"
#include "vmm/coding/gpu_kernels.cuh"
#include "vmm/interop/nvtx.hpp"

namespace vmm::test::promised {

static_assert(Names<Cuda>::hold);
VMM_PIN(CUmemGenericAllocationHandle, Cuda::Handle{});
VMM_PIN(CUstream, Cuda::Stream{});
VMM_PIN(CUevent, Cuda::Event{});
VMM_PIN(CUdevice, Cuda::Context::device);
VMM_PIN(CUcontext, Cuda::Context::context);
VMM_PIN(Kernels, gpu_kernels());
VMM_PIN(Tracer, nvtx_tracer());

extern VmmAllocator<Cuda>& cuda_allocator;
extern const CudaResource& resource;
extern const cuda::stream_ref& cuda_stream;
static_assert(CudaResource::default_alignment == 256);
VMM_PIN(CudaResource, CudaResource{cuda_allocator});
VMM_PIN(CudaResource, CudaResource{cuda_allocator, "tag"});
VMM_PIN(void*, resource.allocate(cuda_stream, 1));
VMM_PIN(void*, resource.allocate(cuda_stream, 1, 256));
VMM_PIN(void, resource.deallocate(cuda_stream, nullptr, 1));
VMM_PIN(void, resource.deallocate(cuda_stream, nullptr, 1, 256));
VMM_PIN(void*, resource.allocate_sync(1));
VMM_PIN(void*, resource.allocate_sync(1, 256));
VMM_PIN(void, resource.deallocate_sync(nullptr, 1));
VMM_PIN(void, resource.deallocate_sync(nullptr, 1, 256));
VMM_PIN(bool, resource == CudaResource{cuda_allocator});
VMM_PIN(void, get_property(resource, cuda::mr::device_accessible{}));

}  // namespace vmm::test::promised
