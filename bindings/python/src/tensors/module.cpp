// vmm.torch._internals._tensors. Its stub, _tensors.pyi, says what each function does.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/module.hpp"
#include "dlpack_exports.hpp"
#include "error_translation.hpp"
#include "functions.hpp"
#include "graph_addresses.hpp"
#include "layout.hpp"
#include "methods.hpp"
#include "runtime_calls.hpp"
#include "storage_table.hpp"
#include "waits.hpp"

namespace vmm::torch {
namespace {

using python::bind;

void set_layout(std::size_t impl_in_tensor, std::size_t storage_in_impl,
                std::size_t impl_in_storage, std::size_t data_in_storage,
                std::size_t flags_in_storage, std::uint64_t forbidding_flags) {
  layout = {impl_in_tensor,  storage_in_impl,  impl_in_storage,
            data_in_storage, flags_in_storage, forbidding_flags};
}

const void* address_of_storage(PyObject* storage) {
  return Storage::of_python_storage(storage).address();
}

const void* address_of_tensor(PyObject* tensor) { return Storage::of_tensor(tensor).address(); }

bool is_sole_owner(PyObject* storage) {
  return Storage::of_python_storage(storage).is_sole_owner();
}

const void* forbidden_storage_of(PyObject* tensor) {
  const Storage storage = Storage::of_tensor(tensor);
  return storage.is_forbidden() ? storage.impl() : nullptr;
}

std::vector<python::Ref> unwritable(PyObject* tensors) {
  std::vector<python::Ref> found;
  python::for_each_item(tensors, [&](PyObject* tensor) {
    if (Storage::of_tensor(tensor).is_forbidden() || is_watched_and_unwritable(tensor)) {
      found.push_back(python::Ref::share(tensor));
    }
  });
  return found;
}

template <auto Function>
auto on_rows(StorageRow* rows, std::size_t count) {
  return Function({rows, count});
}

void explain_refusals(PyObject* tensor_type, PyObject* storage_type, PyObject* give_address,
                      const std::vector<std::string>& markers, PyObject* give_error) {
  translate_errors(PyType_GetSlot(reinterpret_cast<PyTypeObject*>(tensor_type), Py_tp_new), markers,
                   give_error);
  wrap_address_queries(tensor_type, storage_type, give_address);
}

void watch_writes(int device, bool is_watched) {
  std::erase(watched_devices(), device);
  if (is_watched) watched_devices().push_back(device);
}

void watch_range(std::uintptr_t address, std::size_t size, bool is_read_only) {
  read_only_ranges().erase(address + size);
  if (is_read_only) read_only_ranges().emplace(address + size, address);
}

std::optional<GraphAddresses> read_capture(void* stream) {
  return python::without_gil([&] { return addresses_in_capture(stream); });
}

void define_tensors(PyObject* module) {
  python::add_functions(module, {bind<address_of_storage>("address_of_storage"),
                                 bind<address_of_tensor>("address_of_tensor"),
                                 bind<read_capture>("addresses_in_capture"),
                                 bind<on_rows<allow>>("allow"),
                                 bind<answer_in_place_of>("answer_in_place_of"),
                                 bind<on_rows<are_in_place>>("are_in_place"),
                                 bind<check_function>("check_function"),
                                 bind<wrap_writes>("check_writes"),
                                 bind<clear_unused_stack>("clear_unused_stack"),
                                 bind<dlpack_exports>("dlpack_exports"),
                                 bind<explain_refusals>("explain_refusals"),
                                 bind<on_rows<forbid>>("forbid"),
                                 bind<forbidden_storage_of>("forbidden_storage_of"),
                                 bind<is_sole_owner>("is_sole_owner"),
                                 bind<set_layout>("set_layout"),
                                 bind<unwritable>("unwritable"),
                                 bind<watch_dlpack_exports>("watch_dlpack_exports"),
                                 bind<watch_range>("watch_range"),
                                 bind<watch_writes>("watch_writes"),
                                 bind<wrap_runtime_calls>("wrap_runtime_calls")});
  python::add_value(module, {"END_SLEEP_FOR_RUNNING_CALLS",
                             reinterpret_cast<std::uintptr_t>(end_sleep_for_running_calls)});
}

}  // namespace
}  // namespace vmm::torch

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__tensors() {
  return vmm::python::create_module("vmm.torch._internals._tensors", vmm::torch::define_tensors);
}
