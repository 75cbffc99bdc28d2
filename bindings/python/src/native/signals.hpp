#pragma once

// Python raises a signal handler's exception in whatever code the main thread runs next. That must
// not be a callback which has to run, such as the `after_remap` that undoes a `before_unmap`.

#include "common/python.hpp"

namespace vmm::python {

void load_signal_functions();

/// Calls `function` inside a `CallbackScope`, and returns its exception or null. What the handlers
/// of earlier signals raise goes to `keep_interrupt`, as does the first Ctrl-C during the function.
/// A second one interrupts it, so that a function which hangs can be stopped.
Ref call_uninterrupted(const Ref& function, const Ref& argument_or_null = {});

}  // namespace vmm::python
