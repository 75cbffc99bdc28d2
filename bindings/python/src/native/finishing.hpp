#pragma once

// For objects whose end waits for one of libvmm's threads, which may need Python.

#include "common/python.hpp"

namespace vmm::python {

inline PyObject* start_python_thread = nullptr;

/// Finds the function now, since it could not be imported during exit.
inline void load_thread_starter() {
  start_python_thread = attribute_of("_thread", "start_new_thread").release();
}

/// Hands the object that `make` returns to a new thread, which calls its method `finish`. Without
/// one, the object is kept for good.
template <class Make>
void finish_on_new_thread(Make make) noexcept {
  const Ref pending = take_exception();
  Ref object;
  const auto start = [&] {
    object = make();
    const Ref finish = checked(PyObject_GetAttrString(object.get(), "finish"));
    checked(PyObject_CallFunction(start_python_thread, "O()", finish.get()));
  };
  if (Py_IsInitialized() == 0 || !attempt(start)) {
    PyErr_Clear();
    object.release();
  }
  if (pending) set_exception(pending);
}

/// `handler` must last for good. Handlers run in the reverse of this order.
inline void run_at_exit(PyObject* module, PyMethodDef& handler) {
  const Ref function = checked(PyCFunction_NewEx(&handler, module, nullptr));
  checked(PyObject_CallFunctionObjArgs(attribute_of("atexit", "register").get(), function.get(),
                                       nullptr));
}

}  // namespace vmm::python
