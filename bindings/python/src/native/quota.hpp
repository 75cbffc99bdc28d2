#pragma once

#include "common/object.hpp"
#include "handle.hpp"
#include "vmm.h"

namespace vmm::python {

struct Quota {
  void traverse(Visitor& /*visit*/) const {}

  /// The handle in a Python object, or null for null.
  static const vmm_quota* in(const Ref& object) {
    return object ? Object<Quota>::of(object.get()).handle.get() : nullptr;
  }

  Handle<vmm_quota, vmm_quota_destroy> handle;
};

void define_quota(PyObject* module);

}  // namespace vmm::python
