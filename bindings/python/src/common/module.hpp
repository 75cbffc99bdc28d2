#pragma once

// Plain C++ functions as those of a Python module. Their parameters and results are converted as
// convert.hpp says, and their exceptions as `attempt` does.

#include <cstddef>
#include <initializer_list>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "convert.hpp"
#include "python.hpp"

namespace vmm::python {

/// The `Ref` that `body` returns, or null once its exception is Python's.
template <class Body>
PyObject* result_of(Body body) noexcept {
  Ref result;
  attempt([&] { result = body(); });
  return result.release();
}

/// `self` comes before the `rest` of the arguments, unless it is null.
template <class Result, class... Parameters>
Ref call_with(Result (*function)(Parameters...), PyObject* self, PyObject* const* rest,
              Py_ssize_t count) {
  if (std::cmp_not_equal(self != nullptr ? count + 1 : count, sizeof...(Parameters))) {
    PyErr_SetString(PyExc_TypeError, "wrong number of arguments");
    throw PythonError{};
  }
  [[maybe_unused]] const auto next = [&] {
    return self != nullptr ? std::exchange(self, nullptr) : *rest++;
  };
  std::tuple<std::decay_t<Parameters>...> values{from_python<std::decay_t<Parameters>>(next())...};
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, std::move(values));
    return Ref::share(Py_None);
  } else {
    return to_python(std::apply(function, std::move(values)));
  }
}

template <auto Function>
PyObject* entry_point(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  PyObject* object = PyModule_Check(self) != 0 ? nullptr : self;
  return result_of([&] { return call_with(Function, object, arguments, count); });
}

/// A function of a module, or a method whose first parameter is the object.
template <auto Function>
PyMethodDef bind(const char* name) {
  auto* any_function = reinterpret_cast<void (*)()>(&entry_point<Function>);
  return {name, reinterpret_cast<PyCFunction>(any_function), METH_FASTCALL, nullptr};
}

/// The table that CPython takes. It lasts for good, as modules and types do.
inline PyMethodDef* table_of(std::vector<PyMethodDef> functions) {
  functions.emplace_back();
  return (new std::vector{std::move(functions)})->data();
}

inline void add_functions(PyObject* module, std::initializer_list<PyMethodDef> functions) {
  if (PyModule_AddFunctions(module, table_of(functions)) != 0) throw PythonError{};
}

inline void add_value(PyObject* module, const Field& field) {
  if (PyModule_AddObjectRef(module, field.name, field.value.get()) != 0) throw PythonError{};
}

/// All that a `PyInit_` function has to do. `define` adds the module's contents.
inline PyObject* create_module(const char* name, void (*define)(PyObject* module)) {
  return result_of([&] {
    Ref module = checked(PyModule_Create((new PyModuleDef{
        PyModuleDef_HEAD_INIT, name, nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr})));
    define(module.get());
    return module;
  });
}

}  // namespace vmm::python
