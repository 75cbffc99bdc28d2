// The context manager. It is compiled so that no signal handler runs between opening a scope and
// the start of the `with` block, or between the block's end and closing the scope.

#include <array>
#include <memory>
#include <stdexcept>
#include <utility>

#include "binding.hpp"
#include "scope.hpp"

namespace vmm::torch {
namespace {

struct ScopeObject {
  PyObject base;
  std::shared_ptr<Scope>* open;  ///< Null outside the `with` block.
};

ScopeObject& object_of(PyObject* self) { return *reinterpret_cast<ScopeObject*>(self); }

/// From a `ThreadSettings` of scope.py.
ThreadSettings read_settings(PyObject* tuple) {
  unsigned long long exchange = 0;
  unsigned long long tag = 0;
  const char* values = nullptr;
  Py_ssize_t size = 0;
  int cover_all_devices = 0;
  parse(tuple, "KKy#p", &exchange, &tag, &values, &size, &cover_all_devices);
  return {reinterpret_cast<decltype(ThreadSettings::exchange)>(exchange),
          reinterpret_cast<decltype(ThreadSettings::tag)>(tag),
          {values, values + size},
          cover_all_devices != 0};
}

/// From what `Scope._describe` of scope.py returns.
std::shared_ptr<Scope> read_scope(PyObject* description) {
  auto scope = std::make_shared<Scope>();
  unsigned long long serial = 0;
  int kind = 0;
  int threads = 0;
  int follows_task = 0;
  int inside_capture = 0;
  int keeps_contents = 0;
  const char* tag = nullptr;
  PyObject* pool = nullptr;
  PyObject* settings = nullptr;
  parse(description, "Kpp(iisiOOp)", &serial, &follows_task, &inside_capture, &kind, &scope->device,
        &tag, &threads, &pool, &settings, &keeps_contents);
  scope->serial = serial;
  scope->follows_task = follows_task != 0;
  scope->inside_capture = inside_capture != 0;
  scope->kind = static_cast<Scope::Kind>(kind);
  scope->tag = tag;
  scope->threads = static_cast<Scope::Threads>(threads);
  scope->marking = keeps_contents != 0 ? Marking::keep : Marking::none;
  if (pool != Py_None) {
    PoolId& id = scope->graph_pool.emplace();
    parse(pool, "KK", &id.first, &id.second);
  }
  if (settings != Py_None) scope->settings = read_settings(settings);
  return scope;
}

/// Null if it was not open.
std::shared_ptr<Scope> close_if_open(PyObject* self) {
  const std::unique_ptr<std::shared_ptr<Scope>> open{std::exchange(object_of(self).open, nullptr)};
  if (!open) return nullptr;
  close_scope(*open);
  return *open;
}

PyObject* enter_scope(PyObject* self, PyObject* /*unused*/) {
  return result_of([&] {
    const Ref description = checked(PyObject_CallMethod(self, "_describe", nullptr));
    auto scope = std::make_unique<std::shared_ptr<Scope>>(read_scope(description.get()));
    if (object_of(self).open != nullptr)
      throw std::logic_error{"this `with` block is open already"};
    open_scope(*scope);
    object_of(self).open = scope.release();
    return none();
  });
}

PyObject* exit_scope(PyObject* self, PyObject* /*exception*/) {
  return result_of([&] {
    const std::shared_ptr<Scope> scope = close_if_open(self);
    if (!scope) return none();
    const Ref escapes = list_of(scope->possible_escapes);
    return checked(PyObject_CallMethod(self, "_closed", "O", escapes.get()));
  });
}

void deallocate_scope(PyObject* self) {
  if (!python::attempt([&] { close_if_open(self); })) PyErr_WriteUnraisable(nullptr);
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

}  // namespace

Ref make_scope_type() {
  static std::array methods{PyMethodDef{"__enter__", enter_scope, METH_NOARGS, nullptr},
                            PyMethodDef{"__exit__", exit_scope, METH_VARARGS, nullptr},
                            PyMethodDef{}};
  static std::array slots{PyType_Slot{Py_tp_methods, methods.data()},
                          PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(deallocate_scope)},
                          PyType_Slot{}};
  static PyType_Spec spec{"vmm.torch._internals._allocator.Scope", sizeof(ScopeObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  return checked(PyType_FromSpec(&spec));
}

}  // namespace vmm::torch
