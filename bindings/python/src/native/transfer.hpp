#pragma once

#include <functional>
#include <memory>

#include "arena.hpp"
#include "vmm.h"

namespace vmm::python {

/// Runs `start` without the GIL, and returns the object for its transfer. That keeps
/// `options`, which may be null.
Ref start_transfer(const Held<Arena>& arena, std::unique_ptr<PauseOptions> options,
                   const std::function<vmm_status(vmm_transfer**)>& start);

void define_transfer(PyObject* module);

}  // namespace vmm::python
