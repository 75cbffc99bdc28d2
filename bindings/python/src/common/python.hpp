#pragma once

// Owners for what CPython's limited API hands out. The GIL is held unless a comment says otherwise.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <unistd.h>

#include <exception>
#include <utility>

namespace vmm::python {

/// Thrown once Python's error indicator is set.
struct PythonError : std::exception {};

/// Once the interpreter is exiting, CPython ends any other thread that asks for the GIL with
/// `pthread_exit`, which would abort the process at the first `noexcept` frame. Such a thread
/// sleeps here instead, until the process ends. `call` must throw nothing else.
///
/// It is not a `catch`, which aborts too if the thread is handling an exception, and not inlined,
/// since a `noexcept` caller need not run destructors.
template <class Call>
[[gnu::noinline]] void sleep_if_ended(Call call) {
  struct Guard {
    ~Guard() {
      if (returned) return;
      while (true) ::pause();
    }
    bool returned = false;
  } guard;
  call();
  guard.returned = true;
}

/// A strong reference, or null.
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) noexcept : object_(other.object_) { Py_IncRef(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  /// Keeps the object during exit, when a thread that is being ended gets here without the GIL.
  ~Ref() {
    if (object_ != nullptr && Py_IsInitialized() != 0) sleep_if_ended([&] { Py_DecRef(object_); });
  }

  static Ref adopt(PyObject* object) noexcept {
    Ref ref;
    ref.object_ = object;
    return ref;
  }
  static Ref share(PyObject* object) noexcept {
    Py_IncRef(object);
    return adopt(object);
  }

  [[nodiscard]] PyObject* get() const noexcept { return object_; }
  PyObject* release() noexcept { return std::exchange(object_, nullptr); }
  explicit operator bool() const noexcept { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

/// Adopts the result of a call that returns null when it fails.
inline Ref checked(PyObject* result) {
  if (result == nullptr) throw PythonError{};
  return Ref::adopt(result);
}

inline Ref attribute_of(const char* module, const char* name) {
  return checked(PyObject_GetAttrString(checked(PyImport_ImportModule(module)).get(), name));
}

/// Clears the error indicator, and returns the exception that it held.
inline Ref take_exception() noexcept {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  if (type == nullptr) return {};
  sleep_if_ended([&] { PyErr_NormalizeException(&type, &value, &traceback); });
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  return Ref::adopt(value);
}

inline void set_exception(const Ref& exception) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
}

[[noreturn]] inline void throw_exception(const Ref& exception) {
  set_exception(exception);
  throw PythonError{};
}

/// Runs `body`. Returns false, with the error indicator set, if it threw.
template <class Body>
bool attempt(Body body) noexcept {
  bool succeeded = false;
  sleep_if_ended([&] {
    try {
      body();
      succeeded = true;
    } catch (const PythonError&) {
      // The indicator is set already.
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
  });
  return succeeded;
}

template <class Call>
auto without_gil(Call call) {
  struct Released {
    ~Released() {
      sleep_if_ended([&] { PyEval_RestoreThread(state); });
    }
    PyThreadState* state = PyEval_SaveThread();
  } const released;
  return call();
}

/// Shows references to the garbage collector.
class Visitor {
 public:
  Visitor(visitproc visit, void* argument) : visit_(visit), argument_(argument) {}

  void operator()(PyObject* object) {
    if (object != nullptr && result_ == 0) result_ = visit_(object, argument_);
  }
  void operator()(const Ref& ref) { (*this)(ref.get()); }
  [[nodiscard]] int result() const { return result_; }

 private:
  visitproc visit_;
  void* argument_;
  int result_ = 0;
};

}  // namespace vmm::python
