// vmm.torch._internals._tensors. Its stub, _tensors.pyi, says what each function does.

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "../torch/binding.hpp"
#include "dlpack_exports.hpp"
#include "error_translation.hpp"
#include "functions.hpp"
#include "graph_addresses.hpp"
#include "layout.hpp"
#include "methods.hpp"
#include "storage_table.hpp"
#include "waits.hpp"

namespace vmm::torch {
namespace {

Ref set_layout(PyObject* arguments) {
  parse(arguments, "kkkkkk", &layout.impl_in_tensor, &layout.storage_in_impl,
        &layout.impl_in_storage, &layout.data_in_storage, &layout.flags_in_storage,
        &layout.forbidding_flags);
  return none();
}

PyObject* only_argument(PyObject* arguments) {
  PyObject* object = nullptr;
  parse(arguments, "O", &object);
  return object;
}

Ref address_of_storage(PyObject* arguments) {
  return to_python(Storage::of_python_storage(only_argument(arguments)).address());
}

Ref address_of_tensor(PyObject* arguments) {
  return to_python(Storage::of_tensor(only_argument(arguments)).address());
}

Ref forbidden_storage_of(PyObject* arguments) {
  const Storage storage = Storage::of_tensor(only_argument(arguments));
  return to_python(storage.is_forbidden() ? storage.impl() : nullptr);
}

Ref list_unwritable(PyObject* arguments) {
  PyObject* tensors = nullptr;
  parse(arguments, "O!", &PyList_Type, &tensors);
  Ref found = checked(PyList_New(0));
  for (Py_ssize_t i = 0; i < PyList_Size(tensors); ++i) {
    PyObject* tensor = PyList_GetItem(tensors, i);
    if (!Storage::of_tensor(tensor).is_forbidden() && !is_watched_and_unwritable(tensor)) continue;
    if (PyList_Append(found.get(), tensor) != 0) throw python::PythonError{};
  }
  return found;
}

Ref is_sole_owner(PyObject* arguments) {
  return to_python(Storage::of_python_storage(only_argument(arguments)).is_sole_owner());
}

std::span<StorageRow> rows_of(PyObject* arguments) {
  unsigned long long address = 0;
  unsigned long count = 0;
  parse(arguments, "Kk", &address, &count);
  return {reinterpret_cast<StorageRow*>(address), count};
}

Ref forbid_rows(PyObject* arguments) {
  forbid(rows_of(arguments));
  return none();
}

Ref allow_rows(PyObject* arguments) {
  allow(rows_of(arguments));
  return none();
}

Ref are_rows_in_place(PyObject* arguments) { return to_python(are_in_place(rows_of(arguments))); }

Ref explain_refusals(PyObject* arguments) {
  PyObject* tensor_type = nullptr;
  PyObject* storage_type = nullptr;
  PyObject* give_address = nullptr;
  const char* marker = nullptr;
  PyObject* give_error = nullptr;
  parse(arguments, "OOOyO", &tensor_type, &storage_type, &give_address, &marker, &give_error);
  translate_errors(PyType_GetSlot(reinterpret_cast<PyTypeObject*>(tensor_type), Py_tp_new), marker,
                   give_error);
  wrap_address_queries(tensor_type, storage_type, give_address);
  return none();
}

Ref check_writes(PyObject* arguments) {
  PyObject* tensor_type = nullptr;
  PyObject* list = nullptr;
  PyObject* callback = nullptr;
  parse(arguments, "OO!O", &tensor_type, &PyList_Type, &list, &callback);
  std::vector<std::string> names;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    const char* name = PyUnicode_AsUTF8AndSize(PyList_GetItem(list, i), nullptr);
    if (name == nullptr) throw python::PythonError{};
    names.emplace_back(name);
  }
  wrap_writes(tensor_type, names, callback);
  return none();
}

Ref watch_writes(PyObject* arguments) {
  int device = 0;
  int is_watched = 0;
  parse(arguments, "ip", &device, &is_watched);
  std::erase(watched_devices(), device);
  if (is_watched != 0) watched_devices().push_back(device);
  return none();
}

Ref watch_range(PyObject* arguments) {
  unsigned long address = 0;
  unsigned long size = 0;
  int is_read_only = 0;
  parse(arguments, "kkp", &address, &size, &is_read_only);
  read_only_ranges().erase(address + size);
  if (is_read_only != 0) read_only_ranges().emplace(address + size, address);
  return none();
}

Ref check_function_writes(PyObject* arguments) {
  PyObject* function = nullptr;
  unsigned long offset = 0;
  int writes = 0;
  parse(arguments, "Oki", &function, &offset, &writes);
  check_function(function, offset, static_cast<Writes>(writes));
  return none();
}

Ref answer_method(PyObject* arguments) {
  PyObject* type = nullptr;
  const char* name = nullptr;
  PyObject* answer = nullptr;
  parse(arguments, "O!sO", &PyType_Type, &type, &name, &answer);
  answer_in_place_of(type, name, answer);
  return none();
}

Ref watch_exports(PyObject* arguments) {
  watch_dlpack_exports(only_argument(arguments));
  return none();
}

Ref list_exports(PyObject* /*arguments*/) { return list_of(dlpack_exports()); }

Ref read_capture(PyObject* arguments) {
  unsigned long long stream = 0;
  parse(arguments, "K", &stream);
  const auto found =
      python::without_gil([&] { return addresses_in_capture(reinterpret_cast<void*>(stream)); });
  return found ? list_of(*found) : none();
}

Ref clear_stack(PyObject* /*arguments*/) {
  clear_unused_stack();
  return none();
}

std::array methods{method<set_layout>("set_layout"),
                   method<address_of_storage>("address_of_storage"),
                   method<address_of_tensor>("address_of_tensor"),
                   method<forbidden_storage_of>("forbidden_storage_of"),
                   method<list_unwritable>("unwritable"),
                   method<is_sole_owner>("is_sole_owner"),
                   method<forbid_rows>("forbid"),
                   method<allow_rows>("allow"),
                   method<are_rows_in_place>("are_in_place"),
                   method<explain_refusals>("explain_refusals"),
                   method<check_writes>("check_writes"),
                   method<watch_writes>("watch_writes"),
                   method<watch_range>("watch_range"),
                   method<check_function_writes>("check_function"),
                   method<answer_method>("answer_in_place_of"),
                   method<watch_exports>("watch_dlpack_exports"),
                   method<list_exports>("dlpack_exports"),
                   method<read_capture>("addresses_in_capture"),
                   method<clear_stack>("clear_unused_stack"),
                   PyMethodDef{}};

PyModuleDef definition{PyModuleDef_HEAD_INIT,
                       "vmm.torch._internals._tensors",
                       nullptr,
                       -1,
                       methods.data(),
                       nullptr,
                       nullptr,
                       nullptr,
                       nullptr};

}  // namespace
}  // namespace vmm::torch

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__tensors() { return PyModule_Create(&vmm::torch::definition); }
