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
  /// For `resume_with`, while another process gives memory back. The resume then loads what fits,
  /// and calls this whenever the device is full. If it returns true the resume tries again, and
  /// otherwise it fails as usual.
  std::function<bool()> wait_for_room = {};
  /// For `resume_with`: it only ends the pause, as the other two do in any case.
  bool keep_offloaded = false;
};

}  // namespace vmm
