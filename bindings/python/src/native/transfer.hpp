#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "arena.hpp"
#include "tags.hpp"
#include "vmm.h"

namespace vmm::python {

/// The tags that a transfer pauses, and those that it resumes.
struct TransferTags {
  Tags out = std::vector<std::string>{};
  Tags in = std::vector<std::string>{};
};

/// Runs `start` without the GIL, and returns the object for its transfer. That keeps
/// `options`, which may be null.
Ref start_transfer(const Held<Arena>& arena, TransferTags tags,
                   std::unique_ptr<PauseOptions> options,
                   const std::function<vmm_status(vmm_transfer**)>& start);

/// Waits while a transfer is changing the tag of the buffer at `data`. A copy would wait for that
/// in libvmm, where signal handlers cannot run.
void wait_for_transfers(const Arena& arena, const std::string& tag, const void* data);

void define_transfer(PyObject* module);

}  // namespace vmm::python
