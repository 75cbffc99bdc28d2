#include "signals.hpp"

#include <csignal>
#include <utility>

#include "errors.hpp"

namespace vmm::python {
namespace {

// Those of the module `signal` are written in Python, and so could be interrupted themselves.
PyObject* get_handler = nullptr;
PyObject* set_handler = nullptr;

/// Stands in for the handler of SIGINT. `state` is a list of that handler and what it has raised.
PyObject* defer_interrupt(PyObject* state, PyObject* arguments) {
  PyObject* result = PyObject_CallObject(PyList_GetItem(state, 0), arguments);
  if (result != nullptr || PyList_Size(state) > 1) return result;
  return PyList_Append(state, take_exception().get()) == 0 ? Ref::share(Py_None).release()
                                                           : nullptr;
}

PyMethodDef defer_interrupt_definition{"defer_interrupt", defer_interrupt, METH_VARARGS, nullptr};

void run_pending_handlers() {
  while (PyErr_CheckSignals() != 0) keep_interrupt(take_exception());
}

/// Replaces Python's handler of SIGINT, and not the system's, which another library may have set.
/// Returns false on a thread that handles no signals.
bool replace_handler(const Ref& handler) {
  struct sigaction action = {};
  ::sigaction(SIGINT, nullptr, &action);
  while (true) {
    run_pending_handlers();
    if (Ref::adopt(PyObject_CallFunction(set_handler, "iO", SIGINT, handler.get()))) break;
    Ref exception = take_exception();
    if (PyErr_GivenExceptionMatches(exception.get(), PyExc_ValueError) != 0) return false;
    keep_interrupt(std::move(exception));
  }
  ::sigaction(SIGINT, &action, nullptr);
  return true;
}

Ref current_handler() { return checked(PyObject_CallFunction(get_handler, "i", SIGINT)); }

}  // namespace

void load_signal_functions() {
  get_handler = attribute_of("_signal", "getsignal").release();
  set_handler = attribute_of("_signal", "signal").release();
}

Ref call_uninterrupted(const Ref& function, const Ref& argument_or_null) {
  const auto call = [&] {
    run_pending_handlers();
    const Ref result =
        Ref::adopt(PyObject_CallFunctionObjArgs(function.get(), argument_or_null.get(), nullptr));
    return result ? Ref{} : take_exception();
  };
  if (Py_IsInitialized() == 0) return call();
  const Ref handler = current_handler();
  if (PyCallable_Check(handler.get()) == 0) return call();

  const Ref state = checked(Py_BuildValue("[O]", handler.get()));
  const Ref deferring =
      checked(PyCFunction_NewEx(&defer_interrupt_definition, state.get(), nullptr));
  if (!replace_handler(deferring)) return call();
  Ref exception = call();
  if (current_handler().get() == deferring.get()) replace_handler(handler);
  if (PyList_Size(state.get()) > 1) keep_interrupt(Ref::share(PyList_GetItem(state.get(), 1)));
  // The function may have saved `deferring` to put it back later. From now on it defers nothing.
  if (PyList_Append(state.get(), Py_None) != 0) throw PythonError{};
  return exception;
}

}  // namespace vmm::python
