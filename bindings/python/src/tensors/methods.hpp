#pragma once

// Wraps compiled methods of PyTorch's where they are defined. The Python objects stay the same, so
// `__torch_function__` and the compiler still recognise them, and earlier imports are covered too.

#include <string>
#include <vector>

#include "../native/python.hpp"

namespace vmm::torch {

/// Throws if the table has no such entry.
[[nodiscard]] PyMethodDef& method_in(PyMethodDef* table, const std::string& name);

/// PyTorch refuses even to tell the address of a forbidden storage. From now on `data_ptr()` of
/// such a tensor or storage returns `callback(self)`.
void wrap_address_queries(PyObject* tensor_type, PyObject* storage_type, PyObject* callback);

/// Whether it lies in a tag on one of the `watched_devices`, and cannot be written to now.
[[nodiscard]] bool is_watched_and_unwritable(const PyObject* tensor);

/// From now on the named methods of such a tensor first call `callback(self)`, which can raise.
void wrap_writes(PyObject* tensor_type, const std::vector<std::string>& names, PyObject* callback);

/// Those that have a frozen tag. The GIL guards it.
[[nodiscard]] std::vector<int>& watched_devices();

}  // namespace vmm::torch
