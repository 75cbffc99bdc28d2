#include "scope_type.hpp"

#include <array>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "common/module.hpp"
#include "scope.hpp"

namespace vmm::torch {
namespace {

using python::checked;
using python::from_python;
using python::Ref;

struct ScopeObject {
  PyObject base;
  std::shared_ptr<Scope>* open;  ///< Null outside the `with` block.
};

ScopeObject& object_of(PyObject* self) { return *reinterpret_cast<ScopeObject*>(self); }

/// Fills `places` from the items of a tuple.
template <class... Places>
void unpack(const Ref& tuple, Places&... places) {
  std::tie(places...) = from_python<std::tuple<Places...>>(tuple.get());
}

/// From what `Scope._describe` of scope.py returns.
std::shared_ptr<Scope> read_scope(const Ref& description) {
  auto scope = std::make_shared<Scope>();
  Ref target;
  Ref settings;
  bool keeps_contents = false;
  unpack(description, scope->serial, scope->follows_task, scope->inside_capture, target);
  unpack(target, scope->kind, scope->device, scope->tag, scope->threads, scope->graph_pool,
         settings, keeps_contents);
  scope->marking = keeps_contents ? Marking::keep : Marking::none;
  if (settings) {
    Ref values;
    ThreadSettings& own = scope->settings;
    unpack(settings, own.exchange, own.tag, values, own.cover_all_devices);
    own.values = python::text_from_python(values.get());
  }
  return scope;
}

/// Null if it was not open.
std::shared_ptr<Scope> close_if_open(PyObject* self) {
  const std::unique_ptr<std::shared_ptr<Scope>> open{std::exchange(object_of(self).open, nullptr)};
  if (!open) return nullptr;
  close_scope(*open);
  return *open;
}

void enter_scope(PyObject* self) {
  auto scope = std::make_unique<std::shared_ptr<Scope>>(
      read_scope(checked(PyObject_CallMethod(self, "_describe", nullptr))));
  if (object_of(self).open != nullptr) throw std::logic_error{"this `with` block is open already"};
  open_scope(*scope);
  object_of(self).open = scope.release();
}

void exit_scope(PyObject* self, PyObject* /*type*/, PyObject* /*value*/, PyObject* /*traceback*/) {
  if (const std::shared_ptr<Scope> scope = close_if_open(self)) {
    const Ref escapes = python::to_python(scope->possible_escapes);
    checked(PyObject_CallMethod(self, "_closed", "O", escapes.get()));
  }
}

void deallocate_scope(PyObject* self) {
  if (!python::attempt([&] { close_if_open(self); })) PyErr_WriteUnraisable(nullptr);
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

}  // namespace

Ref make_scope_type() {
  PyMethodDef* methods = python::table_of(
      {python::bind<enter_scope>("__enter__"), python::bind<exit_scope>("__exit__")});
  static std::array slots{PyType_Slot{Py_tp_methods, methods},
                          PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(deallocate_scope)},
                          PyType_Slot{}};
  static PyType_Spec spec{"vmm.torch._internals._allocator.Scope", sizeof(ScopeObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  return checked(PyType_FromSpec(&spec));
}

}  // namespace vmm::torch
