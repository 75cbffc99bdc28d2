#pragma once

#include "callbacks.hpp"
#include "common/object.hpp"
#include "handle.hpp"
#include "structs.hpp"
#include "vmm.h"

namespace vmm::python {

/// Each call and each transfer holds the arena's object, so it is never destroyed in a callback.
struct Arena {
  void traverse(Visitor& visit) const { callbacks.traverse(visit); }
  [[nodiscard]] vmm_arena* get() const { return handle.get(); }

  Callbacks callbacks;
  Handle<vmm_arena, vmm_arena_destroy> handle;
};

// Each of these adds its type, if it has one, and the functions that take an arena.
void define_arena(PyObject* module);
void define_buffer(PyObject* module);
void define_device(PyObject* module);
void define_group(PyObject* module);
void define_growable(PyObject* module);
void define_offloading(PyObject* module);
void define_pausing(PyObject* module);
void define_process(PyObject* module);
void define_residency(PyObject* module);
void define_sharing(PyObject* module);
void define_streaming(PyObject* module);
void define_tags(PyObject* module);

}  // namespace vmm::python
