#pragma once

// Checks what PyTorch's compiled functions write to. The hash of such a function depends on its
// entry in the method table, so that must not change. Each function object has a `vectorcall`
// pointer too, which is null for PyTorch's, and which CPython prefers once it is set.

#include <cstddef>

#include "common/python.hpp"

namespace vmm::torch {

enum class Writes {
  nothing,        ///< The function is called directly again.
  out,            ///< Its `out=` is checked.
  first_argument  ///< That is checked too.
};

/// The check is that of `may_write`. `offset` is that of the pointer in a function object.
void check_function(PyObject* function, std::size_t offset, Writes writes);

}  // namespace vmm::torch
