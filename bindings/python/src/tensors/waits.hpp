#pragma once

// Wraps the compiled methods of PyTorch's streams and events that ask about work on the device.

#include <string>

#include "common/python.hpp"

namespace vmm::torch {

/// From now on the method returns `answer()`, unless that is `NotImplemented`.
void answer_in_place_of(PyObject* type, const std::string& name, PyObject* answer);

}  // namespace vmm::torch
