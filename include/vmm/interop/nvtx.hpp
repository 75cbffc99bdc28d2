#pragma once

#include <nvtx3/nvToolsExt.h>

#include "vmm/arena_options.hpp"

namespace vmm {

/// Shows an arena's calls and their phases in Nsight: `{.tracer = vmm::nvtx_tracer()}`.
[[nodiscard]] inline Tracer nvtx_tracer() {
  Tracer tracer;  // nvcc mistranslates these lambdas in designated initialisers.
  tracer.begin = [](const char* name) { nvtxRangePushA(name); };
  tracer.end = [] { nvtxRangePop(); };
  return tracer;
}

}  // namespace vmm
