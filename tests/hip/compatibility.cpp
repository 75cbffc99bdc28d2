// The promised names that need HIP. Compiling this file is the test.

#include "compatibility/names.hpp"
#include "vmm/backend/hip.hpp"

#if __has_include(<roctracer/roctx.h>)
#include "vmm/interop/hip_roctx.hpp"
VMM_PIN(vmm::Tracer, vmm::roctx_tracer());
#endif

namespace vmm::test::promised {

static_assert(Names<Hip>::hold);
VMM_PIN(hipMemGenericAllocationHandle_t, Hip::Handle{});
VMM_PIN(hipStream_t, Hip::Stream{});
VMM_PIN(hipEvent_t, Hip::Event{});
VMM_PIN(int, Hip::Context::device);
VMM_PIN(int, Hip::Context::version);

}  // namespace vmm::test::promised
