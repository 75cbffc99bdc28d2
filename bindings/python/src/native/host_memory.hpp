#pragma once

#include <cstddef>

#include "common/python.hpp"

// `Py_buffer` joined the stable ABI only in 3.11. These two stay in that ABI, but the headers call
// them deprecated, and from 3.13 on leave them out.
#if PY_VERSION_HEX >= 0x030D0000
// NOLINTBEGIN(readability-identifier-naming)
extern "C" PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject*, const void**, Py_ssize_t*);
extern "C" PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject*, void**, Py_ssize_t*);
// NOLINTEND(readability-identifier-naming)
#endif

namespace vmm::python {

/// The bytes of a contiguous Python buffer. It cannot be resized or closed while `view` exists.
template <class Void>
struct HostMemory {
  Ref view;
  Void* data = nullptr;
  std::size_t size = 0;
};

template <class Void>
HostMemory<Void> host_memory(const Ref& object, int (*find)(PyObject*, Void**, Py_ssize_t*)) {
  HostMemory<Void> memory{checked(PyMemoryView_FromObject(object ? object.get() : Py_None))};
  Py_ssize_t size = 0;
  if (find(memory.view.get(), &memory.data, &size) != 0) throw PythonError{};
  memory.size = static_cast<std::size_t>(size);
  return memory;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
inline HostMemory<const void> readable(const Ref& object) {
  return host_memory(object, PyObject_AsReadBuffer);
}
inline HostMemory<void> writable(const Ref& object) {
  return host_memory(object, PyObject_AsWriteBuffer);
}
#pragma GCC diagnostic pop

}  // namespace vmm::python
