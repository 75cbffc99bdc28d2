#pragma once

#include <functional>

#include "arena.hpp"
#include "tags.hpp"
#include "vmm.h"

namespace vmm::python {

/// Runs `start` without the GIL, and returns the object for its transfer, which pauses `out`.
Ref start_transfer(const Held<Arena>& arena, const Tags& out,
                   const std::function<vmm_status(vmm_transfer**)>& start);

void define_transfer(PyObject* module);

}  // namespace vmm::python
