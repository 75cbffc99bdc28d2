#pragma once

// The failures that no call can raise, such as a destructor's, as Python's warnings.

namespace vmm::python {

/// Has libvmm report them. It may do so on any thread and under PyTorch's locks, where no Python
/// can run. So they are kept until `warn_of_failures`, or until the main thread next runs Python.
void collect_failures() noexcept;

/// Leaves the error indicator as it is.
void warn_of_failures() noexcept;

}  // namespace vmm::python
