#pragma once

namespace vmm::torch {

/// Puts vmm between PyTorch's caching allocator and its callers, for the rest of the process.
/// `path` is that of `torch._C`. If this throws, nothing has changed.
void install_wrappers(const char* path);

}  // namespace vmm::torch
