#pragma once

// For the functions that Python calls.

#include <cstdint>
#include <utility>

#include "common/python.hpp"
#include "torch_library.hpp"

namespace vmm::torch {

using python::checked;
using python::Ref;

/// What `body` returns, or null once its exception is Python's.
template <class Body>
PyObject* result_of(Body body) noexcept {
  Ref result;
  python::attempt([&] { result = body(); });
  return result.release();
}

template <class... Places>
void parse(PyObject* tuple, const char* format, Places*... places) {
  if (PyArg_ParseTuple(tuple, format, places...) == 0) throw python::PythonError{};
}

inline Ref none() { return Ref::share(Py_None); }
inline Ref to_python(bool value) { return Ref::share(value ? Py_True : Py_False); }
inline Ref to_python(const void* address) {
  return checked(PyLong_FromVoidPtr(const_cast<void*>(address)));
}
inline Ref to_python(std::uint64_t number) { return checked(PyLong_FromUnsignedLongLong(number)); }
inline Ref to_python(const PoolId& id) { return checked(Py_BuildValue("KK", id.first, id.second)); }
inline Ref to_python(const std::pair<PoolId, bool>& pair) {
  return checked(Py_BuildValue("OO", to_python(pair.first).get(), to_python(pair.second).get()));
}

template <class Values>
Ref list_of(const Values& values) {
  Ref list = checked(PyList_New(0));
  for (const auto& value : values) {
    if (PyList_Append(list.get(), to_python(value).get()) != 0) throw python::PythonError{};
  }
  return list;
}

template <Ref (*function)(PyObject*)>
constexpr PyMethodDef method(const char* name) {
  const auto call = [](PyObject* /*module*/, PyObject* arguments) {
    return result_of([&] { return function(arguments); });
  };
  return {name, call, METH_VARARGS, nullptr};
}

/// Defined in scope_type.cpp.
Ref make_scope_type();

}  // namespace vmm::torch
