// The forms of the calls in which a null stream is the thread's own default stream.

#include <cuda.h>

#include <cstdint>
#include <utility>

#include "stand_ins/cuda/driver/call.hpp"

namespace vmm::cuda_stand_in {
namespace {

// All of these functions take at most seven integers or pointers. The 64-bit Linux ABIs pass each
// as one word, and let a function ignore further ones, so one signature serves them all.
using Word = std::uintptr_t;
using AnyFunction = CUresult (*)(Word, Word, Word, Word, Word, Word, Word);

template <class Function, class... Words>
CUresult call_per_thread(Function* function, Words... words) {
  CUstream before = std::exchange(this_thread().default_stream, CU_STREAM_PER_THREAD);
  const CUresult result =
      reinterpret_cast<AnyFunction>(reinterpret_cast<void (*)()>(function))(words...);
  this_thread().default_stream = before;
  return result;
}

}  // namespace

#define VMM_PER_THREAD(name, suffix)                                                            \
  extern "C" CUresult name##_##suffix(Word a, Word b, Word c, Word d, Word e, Word f, Word g) { \
    return call_per_thread(&::name, a, b, c, d, e, f, g);                                       \
  }

VMM_PER_THREAD(cuEventRecord, ptsz)
VMM_PER_THREAD(cuGraphInstantiateWithParams, ptsz)
VMM_PER_THREAD(cuGraphLaunch, ptsz)
VMM_PER_THREAD(cuGraphUpload, ptsz)
VMM_PER_THREAD(cuLaunchHostFunc, ptsz)
VMM_PER_THREAD(cuMemAllocAsync, ptsz)
VMM_PER_THREAD(cuMemAllocFromPoolAsync, ptsz)
VMM_PER_THREAD(cuMemFreeAsync, ptsz)
VMM_PER_THREAD(cuMemcpy, ptds)
VMM_PER_THREAD(cuMemcpy2DAsync_v2, ptsz)
VMM_PER_THREAD(cuMemcpy2D_v2, ptds)
VMM_PER_THREAD(cuMemcpy3DAsync_v2, ptsz)
VMM_PER_THREAD(cuMemcpy3DPeer, ptds)
VMM_PER_THREAD(cuMemcpy3DPeerAsync, ptsz)
VMM_PER_THREAD(cuMemcpy3D_v2, ptds)
VMM_PER_THREAD(cuMemcpyAsync, ptsz)
VMM_PER_THREAD(cuMemcpyAtoH_v2, ptds)
VMM_PER_THREAD(cuMemcpyDtoA_v2, ptds)
VMM_PER_THREAD(cuMemcpyDtoDAsync_v2, ptsz)
VMM_PER_THREAD(cuMemcpyDtoD_v2, ptds)
VMM_PER_THREAD(cuMemcpyDtoHAsync_v2, ptsz)
VMM_PER_THREAD(cuMemcpyDtoH_v2, ptds)
VMM_PER_THREAD(cuMemcpyHtoDAsync_v2, ptsz)
VMM_PER_THREAD(cuMemcpyHtoD_v2, ptds)
VMM_PER_THREAD(cuMemcpyPeer, ptds)
VMM_PER_THREAD(cuMemcpyPeerAsync, ptsz)
VMM_PER_THREAD(cuMemsetD16Async, ptsz)
VMM_PER_THREAD(cuMemsetD16_v2, ptds)
VMM_PER_THREAD(cuMemsetD2D8Async, ptsz)
VMM_PER_THREAD(cuMemsetD2D8_v2, ptds)
VMM_PER_THREAD(cuMemsetD32Async, ptsz)
VMM_PER_THREAD(cuMemsetD32_v2, ptds)
VMM_PER_THREAD(cuMemsetD8Async, ptsz)
VMM_PER_THREAD(cuMemsetD8_v2, ptds)
VMM_PER_THREAD(cuStreamAddCallback, ptsz)
VMM_PER_THREAD(cuStreamBeginCaptureToGraph, ptsz)
VMM_PER_THREAD(cuStreamBeginCapture_v2, ptsz)
VMM_PER_THREAD(cuStreamEndCapture, ptsz)
VMM_PER_THREAD(cuStreamGetCaptureInfo_v3, ptsz)
VMM_PER_THREAD(cuStreamGetCtx, ptsz)
VMM_PER_THREAD(cuStreamGetCtx_v2, ptsz)
VMM_PER_THREAD(cuStreamGetDevice, ptsz)
VMM_PER_THREAD(cuStreamGetFlags, ptsz)
VMM_PER_THREAD(cuStreamGetId, ptsz)
VMM_PER_THREAD(cuStreamGetPriority, ptsz)
VMM_PER_THREAD(cuStreamIsCapturing, ptsz)
VMM_PER_THREAD(cuStreamQuery, ptsz)
VMM_PER_THREAD(cuStreamSynchronize, ptsz)
VMM_PER_THREAD(cuStreamWaitEvent, ptsz)
VMM_PER_THREAD(cuStreamWaitValue32_v2, ptsz)
VMM_PER_THREAD(cuStreamWriteValue32_v2, ptsz)

#undef VMM_PER_THREAD

}  // namespace vmm::cuda_stand_in
