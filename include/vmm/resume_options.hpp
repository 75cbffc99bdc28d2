#pragma once

#include <functional>
#include <vector>

#include "vmm/pause_options.hpp"

namespace vmm {

/// For one call of `resume_with`, `resume_async_with` or `swap_async_with`.
struct ResumeOptions {
  /// The bytes that are to arrive first, in that order. Each range lies in one buffer; with a size
  /// of `unlimited` it is all of that buffer.
  std::vector<ByteRange> order = {};
  /// As `PauseOptions::confirm`. It runs once the contents are on the device, and before any backup
  /// is dropped.
  std::function<void()> confirm = {};
};

}  // namespace vmm
