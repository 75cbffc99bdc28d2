#pragma once

// PyTorch raises a plain `RuntimeError` for a forbidden storage, and has no hook for its type. So
// the calls of `PyErr_SetString` in its Python bindings are sent through a wrapper.

#include <string>
#include <vector>

#include "common/python.hpp"

namespace vmm::torch {

/// From now on, for an error whose message contains a marker, PyTorch raises `callback(message)`,
/// unless that is None. `library` is any address in its Python bindings. It is called once.
void translate_errors(const void* library, std::vector<std::string> markers, PyObject* callback);

}  // namespace vmm::torch
