#pragma once

// What PyTorch's allocator needs from Python. Its callers may or may not hold the GIL.

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "common/python.hpp"

namespace vmm::torch {

/// Gives up the GIL for a wait, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil() noexcept;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_ = nullptr;
};

/// Guards the scopes, the pools, the routings and the placeholders. It is taken before PyTorch's
/// lock, and never waited for with the GIL. It is recursive because PyTorch's allocator runs Python
/// code: for its memory history, and for observers of out-of-memory errors.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_state();

/// Keeps both objects for good. `segments` is the module in segments.py, and `main_thread`
/// is where signal handlers run.
void connect_interpreter(PyObject* segments, PyObject* task_scopes, unsigned long main_thread);

/// Has Python retire the pools whose empty segments are worth giving back. Returns whether
/// `empty_cache` would now free any segment of a tag.
bool retire_pools();
/// The same, at any cost, if that can make room for a tensor of `size` bytes.
bool retire_pools_for(int device, std::size_t size);

/// Has a residency evict idle models for such a tensor. Returns whether any gave back memory.
bool evict_models_for(int device, std::size_t size);

/// The serial numbers of the scopes that the running task has entered, or has inherited.
std::vector<std::uint64_t> scopes_of_task();

}  // namespace vmm::torch
