#include "methods.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "../torch/tags.hpp"
#include "layout.hpp"

namespace vmm::torch {
namespace {

PyObject* address_callback = nullptr;

template <Storage (*storage_of)(const PyObject*) noexcept>
void wrap_address_query(PyObject* type) {
  PyMethodDef& method = method_in(methods_of(type), "data_ptr");
  if (method.ml_flags != METH_NOARGS) throw std::runtime_error{"data_ptr takes arguments"};
  static const PyCFunction original = method.ml_meth;
  method.ml_meth = [](PyObject* self, PyObject* unused) {
    if (!storage_of(self).is_forbidden()) return original(self, unused);
    return PyObject_CallFunctionObjArgs(address_callback, self, nullptr);
  };
}

/// A compiled method is not told which it is, so each needs a wrapper of its own.
constexpr std::size_t most_writes = 256;
std::array<PyCFunction, most_writes> original_writes{};
PyObject* write_callback = nullptr;
PyTypeObject* base_of_tensors = nullptr;

template <std::size_t index, class... Arguments>
PyObject* checked_write(PyObject* self, Arguments... arguments) {
  if (!may_write(self)) return nullptr;
  return function_cast<PyObject* (*)(PyObject*, Arguments...)>(original_writes[index])(
      self, arguments...);
}

template <std::size_t... indices>
PyCFunction wrapper_of_write(std::size_t index, int flags,
                             std::index_sequence<indices...> /*all*/) {
  static constexpr std::array plain{checked_write<indices, PyObject*>...};
  static constexpr std::array with_keywords{checked_write<indices, PyObject*, PyObject*>...};
  if ((flags & METH_KEYWORDS) == 0) return plain.at(index);
  return function_cast<PyCFunction>(with_keywords.at(index));
}

}  // namespace

PyMethodDef* methods_of(PyObject* type) {
  return static_cast<PyMethodDef*>(
      PyType_GetSlot(reinterpret_cast<PyTypeObject*>(type), Py_tp_methods));
}

PyMethodDef& method_in(PyMethodDef* table, const std::string& name) {
  for (; table != nullptr && table->ml_name != nullptr; ++table) {
    if (table->ml_name == name && (table->ml_flags & METH_FASTCALL) == 0) return *table;
  }
  throw std::runtime_error{"vmm does not know this build of PyTorch: it has no compiled " + name};
}

void wrap_address_queries(PyObject* tensor_type, PyObject* storage_type, PyObject* callback) {
  address_callback = Py_NewRef(callback);
  wrap_address_query<Storage::of_tensor>(tensor_type);
  wrap_address_query<Storage::of_python_storage>(storage_type);
}

void wrap_writes(PyObject* tensor_type, const std::vector<std::string>& names, PyObject* callback) {
  write_callback = Py_NewRef(callback);
  base_of_tensors = reinterpret_cast<PyTypeObject*>(tensor_type);
  for (std::size_t i = 0; i < names.size(); ++i) {
    PyMethodDef& method = method_in(methods_of(tensor_type), names[i]);
    const PyCFunction wrapper =
        wrapper_of_write(i, method.ml_flags, std::make_index_sequence<most_writes>{});
    original_writes.at(i) = std::exchange(method.ml_meth, wrapper);
  }
}

bool is_tensor(PyObject* object) { return PyType_IsSubtype(Py_TYPE(object), base_of_tensors) != 0; }

bool is_watched_and_unwritable(const PyObject* tensor) {
  if (watched_devices().empty() && read_only_ranges().empty()) return false;
  const void* address = Storage::of_tensor(tensor).address();
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  const auto range = read_only_ranges().upper_bound(number);
  if (range != read_only_ranges().end() && range->second <= number) return true;
  const auto refuses = [&](int device) { return !is_writable(device, address); };
  return address != nullptr && std::ranges::any_of(watched_devices(), refuses);
}

bool may_write(PyObject* tensor) {
  return !is_watched_and_unwritable(tensor) ||
         python::Ref::adopt(PyObject_CallFunctionObjArgs(write_callback, tensor, nullptr));
}

std::map<std::uintptr_t, std::uintptr_t>& read_only_ranges() {
  static auto* const ranges = new std::map<std::uintptr_t, std::uintptr_t>;
  return *ranges;
}

std::vector<int>& watched_devices() {
  static auto* const devices = new std::vector<int>;
  return *devices;
}

}  // namespace vmm::torch
