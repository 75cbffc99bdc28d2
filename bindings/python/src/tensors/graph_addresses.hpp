#pragma once

// Which memory a CUDA graph uses, read from the parameters of its nodes.

#include <optional>
#include <vector>

namespace vmm::torch {

/// The operands of copies and fills, and the words in kernels' parameters that may be addresses.
using GraphAddresses = std::vector<const void*>;

/// Of the capture that `stream` takes part in. Empty where the driver cannot tell: on ROCm, before
/// CUDA 12.4, and for a capture that has failed.
[[nodiscard]] std::optional<GraphAddresses> addresses_in_capture(void* stream);

/// Kernels are given structs with unset members. This zeroes the unused part of the thread's stack,
/// so that those cannot hold the addresses of tensors from before a capture.
void clear_unused_stack();

}  // namespace vmm::torch
