#pragma once

#include <vector>

#include "vmm/pause_options.hpp"

namespace vmm {

/// For one call of `resume_async_with` or `swap_async_with`.
struct ResumeOptions {
  /// The bytes that are to arrive first, in that order. Each range lies in one buffer; with a size
  /// of `unlimited` it is all of that buffer.
  std::vector<ByteRange> order = {};
};

}  // namespace vmm
