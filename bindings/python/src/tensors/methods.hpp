#pragma once

// Wraps compiled methods of PyTorch's where they are defined. The Python objects stay the same, so
// `__torch_function__` and the compiler still recognise them, and earlier imports are covered too.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/python.hpp"

namespace vmm::torch {

template <class To, class From>
[[nodiscard]] To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

[[nodiscard]] PyMethodDef* methods_of(PyObject* type);

/// Throws if the table has no such entry.
[[nodiscard]] PyMethodDef& method_in(PyMethodDef* table, const std::string& name);

/// PyTorch refuses even to tell the address of a forbidden storage. From now on `data_ptr()` of
/// such a tensor or storage returns `callback(self)`.
void wrap_address_queries(PyObject* tensor_type, PyObject* storage_type, PyObject* callback);

[[nodiscard]] bool is_tensor(PyObject* object);

/// Whether it lies in one of the `read_only_ranges`, or in a tag on one of the `watched_devices`
/// that cannot be written to now.
[[nodiscard]] bool is_watched_and_unwritable(const PyObject* tensor);

/// For such a tensor it calls the callback of `wrap_writes`. False, with Python's error indicator
/// set, if that has raised.
[[nodiscard]] bool may_write(PyObject* tensor);

/// From now on the named methods first ask `may_write(self)`.
void wrap_writes(PyObject* tensor_type, const std::vector<std::string>& names, PyObject* callback);

// The GIL guards these two.

/// Those that have a frozen tag.
[[nodiscard]] std::vector<int>& watched_devices();
/// The first address of each, by its end.
[[nodiscard]] std::map<std::uintptr_t, std::uintptr_t>& read_only_ranges();

}  // namespace vmm::torch
