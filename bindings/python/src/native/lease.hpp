#pragma once

#include <functional>

#include "arena.hpp"

namespace vmm::python {

/// The object for the lease that `acquire` makes, which it runs without the GIL.
Ref take_lease(const Held<Arena>& arena, bool is_streamed,
               const std::function<vmm_status(vmm_lease**)>& acquire);

void define_lease(PyObject* module);

}  // namespace vmm::python
