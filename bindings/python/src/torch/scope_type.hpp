#pragma once

// The context manager. It is compiled so that no signal handler runs between opening a scope and
// the start of the `with` block, or between the block's end and closing the scope.

#include "common/python.hpp"

namespace vmm::torch {

[[nodiscard]] python::Ref make_scope_type();

}  // namespace vmm::torch
