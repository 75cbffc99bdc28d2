#pragma once

// C++ classes as Python's.

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "module.hpp"
#include "python.hpp"

namespace vmm::python {

/// A Python object that owns a `T`, which has `traverse(Visitor&)` and may have two more functions.
/// `collected(object)` runs when the garbage collector finds the object unused, and the static
/// `dropped(value)` takes the `T` when the object goes.
///
/// There is no `tp_clear`, so a `T` is whole for as long as it exists. Every cycle through one also
/// passes through the package's Python class for it, and is broken there.
template <class T>
class Object {
 public:
  static void define(PyObject* module, const char* name, std::vector<PyMethodDef> methods) {
    methods.push_back({"__reduce__", refuse_to_copy, METH_NOARGS, nullptr});
    std::array<PyType_Slot, 5> slots{{{Py_tp_dealloc, reinterpret_cast<void*>(&destroy)},
                                      {Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
                                      {Py_tp_methods, table_of(std::move(methods))}}};
    if constexpr (requires { &T::collected; }) {
      slots[3] = {Py_tp_finalize, reinterpret_cast<void*>(&finalize)};
    }
    PyType_Spec spec{name, sizeof(Layout), 0,
                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots.data()};
    type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release());
    if (PyModule_AddType(module, type) != 0) throw PythonError{};
  }

  /// Takes `value` only if it succeeds.
  static Ref wrap(std::unique_ptr<T>&& value) {
    Ref object = checked(PyType_GenericAlloc(type, 0));
    pointer_in(object.get()) = value.release();
    return object;
  }

  static T& of(PyObject* object) {
    if (Py_TYPE(object) == type) return *pointer_in(object);
    PyErr_Format(PyExc_TypeError, "expected %R, not %R", type, object);
    throw PythonError{};
  }

 private:
  struct Layout {
    PyObject base;
    T* value;
  };

  static T*& pointer_in(PyObject* object) { return reinterpret_cast<Layout*>(object)->value; }

  static void destroy(PyObject* object) {
    PyObject_GC_UnTrack(object);
    std::unique_ptr<T> value{pointer_in(object)};
    PyObject_GC_Del(object);
    Py_DecRef(reinterpret_cast<PyObject*>(type));
    if constexpr (requires { &T::dropped; }) T::dropped(std::move(value));
  }

  static int traverse(PyObject* object, visitproc visit, void* argument) {
    Visitor visitor{visit, argument};
    visitor(reinterpret_cast<PyObject*>(type));
    if (const T* value = pointer_in(object)) value->traverse(visitor);
    return visitor.result();
  }

  static PyObject* refuse_to_copy(PyObject* /*object*/, PyObject* /*nothing*/) {
    PyErr_SetString(PyExc_TypeError, "vmm's objects cannot be copied or pickled");
    return nullptr;
  }

  static void finalize(PyObject* object) { pointer_in(object)->collected(object); }

  static inline PyTypeObject* type = nullptr;
};

/// A parameter that is an `Object<T>`. It keeps the object alive.
template <class T>
class Held {
 public:
  explicit Held(PyObject* object) : value_(&Object<T>::of(object)), object_(Ref::share(object)) {}
  static Held from_python(PyObject* object) { return Held{object}; }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }
  [[nodiscard]] const Ref& object() const { return object_; }

 private:
  T* value_;
  Ref object_;
};

}  // namespace vmm::python
