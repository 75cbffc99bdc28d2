#pragma once

#include <functional>
#include <memory>

#include "arena.hpp"

namespace vmm::python {

/// The object for the lease that `acquire` makes, which it runs without the GIL. Copies in the tags
/// of `model` can then share that lease. `model` is null if the call is bound to fail.
Ref take_lease(const Held<Arena>& arena, const std::shared_ptr<CopyGuard::Model>& model,
               bool is_streamed, const std::function<vmm_status(vmm_lease**)>& acquire);

void define_lease(PyObject* module);

}  // namespace vmm::python
