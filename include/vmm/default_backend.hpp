#pragma once

// CMake defines one of these macros: see `VMM_BACKEND` in docs/building.md.

#if defined(VMM_BACKEND_CUDA)
#include "vmm/backend/cuda.hpp"
namespace vmm {
using DefaultBackend = Cuda;
}
#elif defined(VMM_BACKEND_HIP)
#include "vmm/backend/hip.hpp"
namespace vmm {
using DefaultBackend = Hip;
}
#else
#include "vmm/backend/host.hpp"
namespace vmm {
using DefaultBackend = Host;
}
#endif
