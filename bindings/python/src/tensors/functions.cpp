#include "functions.hpp"

#include <cstddef>
#include <cstring>
#include <stdexcept>

#include "layout.hpp"
#include "methods.hpp"

namespace vmm::torch {
namespace {

using python::checked;
using python::Ref;

using Vectorcall = PyObject* (*)(PyObject*, PyObject* const*, std::size_t, PyObject*);

/// The caller may set the highest bit of the number of arguments.
constexpr std::size_t count_mask = ~std::size_t{0} >> 1U;

/// Of a tensor, or of the tensors in a list or a tuple.
void check_output(PyObject* output) {
  const bool is_sequence = PyList_Check(output) != 0 || PyTuple_Check(output) != 0;
  for (Py_ssize_t i = 0; i < (is_sequence ? PySequence_Size(output) : 1); ++i) {
    const Ref item = is_sequence ? checked(PySequence_GetItem(output, i)) : Ref::share(output);
    if (is_tensor(item.get()) && !may_write(item.get())) throw python::PythonError{};
  }
}

template <Writes writes>
PyObject* checked_call(PyObject* function, PyObject* const* arguments, std::size_t flagged_count,
                       PyObject* keyword_names) {
  const auto count = static_cast<Py_ssize_t>(flagged_count & count_mask);
  Ref positional;
  Ref keywords;
  const bool is_allowed = python::attempt([&] {
    if (writes == Writes::first_argument && count != 0) check_output(arguments[0]);
    positional = checked(PyTuple_New(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyTuple_SetItem(positional.get(), i, Py_NewRef(arguments[i]));
    }
    if (keyword_names == nullptr) return;
    keywords = checked(PyDict_New());
    for (Py_ssize_t i = 0; i < PyTuple_Size(keyword_names); ++i) {
      PyObject* name = PyTuple_GetItem(keyword_names, i);
      PyObject* value = arguments[count + i];
      if (PyUnicode_CompareWithASCIIString(name, "out") == 0) check_output(value);
      if (PyDict_SetItem(keywords.get(), name, value) != 0) throw python::PythonError{};
    }
  });
  if (!is_allowed) return nullptr;
  const auto call = reinterpret_cast<ternaryfunc>(PyType_GetSlot(Py_TYPE(function), Py_tp_call));
  return call(function, positional.get(), keywords.get());
}

}  // namespace

void check_function(PyObject* function, std::size_t offset, Writes writes) {
  if (PyCFunction_GetFlags(function) < 0) throw python::PythonError{};
  if ((PyCFunction_GetFlags(function) & METH_VARARGS) == 0) return;  // Those take no tensor.
  const Vectorcall for_out = checked_call<Writes::out>;
  const Vectorcall for_first = checked_call<Writes::first_argument>;
  const auto present = read_at<Vectorcall>(function, offset);
  if (present != nullptr && present != for_out && present != for_first) {
    throw std::runtime_error{"vmm does not know how this Python calls compiled functions"};
  }
  Vectorcall wanted = nullptr;
  if (writes != Writes::nothing) wanted = writes == Writes::out ? for_out : for_first;
  std::memcpy(reinterpret_cast<std::byte*>(function) + offset, static_cast<void*>(&wanted),
              sizeof wanted);
}

}  // namespace vmm::torch
