#pragma once

// In a deep sleep the driver makes a call wait until the sleep has ended, and the waiting thread
// may be the only one, or hold the GIL. So PyTorch's calls of the CUDA runtime end the sleep first.

#include <string>

namespace vmm::torch {

/// Wraps the calls that one of PyTorch's libraries makes, for the rest of the process's life. It
/// does nothing if that library is not loaded.
void wrap_runtime_calls(const std::string& path);

/// For just after a sleep has begun, before the GIL is taken again. A call that began a moment
/// before the sleep may be waiting in the driver by now.
void end_sleep_for_running_calls() noexcept;

}  // namespace vmm::torch
