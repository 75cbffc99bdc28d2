#pragma once

#include <roctracer/roctx.h>

#include "vmm/arena_options.hpp"

namespace vmm {

/// Shows an arena's calls and their phases in rocprof: `{.tracer = vmm::roctx_tracer()}`. Link with
/// `-lroctx64`.
[[nodiscard]] inline Tracer roctx_tracer() {
  Tracer tracer;
  tracer.begin = [](const char* name) { roctxRangePushA(name); };
  tracer.end = [] { roctxRangePop(); };
  return tracer;
}

}  // namespace vmm
