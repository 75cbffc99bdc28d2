#pragma once

// Which GPU memory PyTorch has handed to other libraries through DLPack, until they let go of it.

#include <vector>

#include "common/python.hpp"

namespace vmm::torch {

/// `module` is `torch._C`. It is called once.
void watch_dlpack_exports(PyObject* module);

/// The first address of each export.
[[nodiscard]] std::vector<const void*> dlpack_exports();

}  // namespace vmm::torch
