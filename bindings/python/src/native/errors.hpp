#pragma once

// libvmm's failures, and the exceptions of callbacks, as Python's exceptions.

#include <string>

#include "common/python.hpp"
#include "vmm.h"

namespace vmm::python {

/// Finds the package's exception classes, which could not be imported during exit.
void load_error_classes();

/// Raises the exception for `status`.
[[noreturn]] void refuse(vmm_status status, const std::string& message);

/// The exception for this thread's last error.
Ref last_error();

/// What a callback returns for an exception, so that the failed call can find that again.
int next_failure_code() noexcept;

/// Keeps a callback's exception for the `check` that follows the call on this thread. `code` is
/// what the callback returns.
void keep_failure(int code, Ref exception);

/// The same for the exception of a signal handler, which is raised even if the call succeeds.
void keep_interrupt(Ref exception);

/// Whether this thread keeps one. It needs no GIL.
bool is_interrupted() noexcept;

/// Follows each call of libvmm, before any Python code can run and overwrite the last error.
void check(vmm_status status);

/// Raises if a call could wait for ever, because exit has stopped a thread that holds a tag.
void refuse_if_threads_were_stopped();

/// Runs a function that returns a status without the GIL, and checks that.
template <class Call>
void run(Call call) {
  refuse_if_threads_were_stopped();
  check(without_gil(call));
}

/// The same for a function of vmm.h that returns a `T` through its last parameter.
template <class T, class Function, class... Arguments>
T ask(Function function, Arguments... arguments) {
  T result{};
  run([&] { return function(arguments..., &result); });
  return result;
}

}  // namespace vmm::python
