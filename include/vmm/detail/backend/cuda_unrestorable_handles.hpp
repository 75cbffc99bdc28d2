#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <new>

#include "vmm/error.hpp"

namespace vmm::detail {

/// The process's handles that rule out a deep sleep: the driver takes a checkpoint of a process
/// that has one, and then cannot restore it. Thread-safe.
class CudaUnrestorableHandles {
 public:
  enum class Kind { imported, on_host };

  /// It is never destroyed, since owners still release their handles at exit.
  static CudaUnrestorableHandles& get() noexcept {
    using Self = CudaUnrestorableHandles;
    alignas(Self) static std::array<std::byte, sizeof(Self)> storage;
    static auto* const handles = new (storage.data()) Self;
    return *handles;
  }

  void add(CUmemGenericAllocationHandle handle, Kind kind) {
    const std::lock_guard lock{mutex_};
    handles_.emplace(handle, kind);
    has_any_ = true;
  }

  /// Does nothing for any other handle.
  void remove(CUmemGenericAllocationHandle handle) noexcept {
    if (!has_any_) return;
    const std::lock_guard lock{mutex_};
    if (const auto found = handles_.find(handle); found != handles_.end()) handles_.erase(found);
    has_any_ = !handles_.empty();
  }

  void throw_if_any() {
    const std::lock_guard lock{mutex_};
    if (handles_.empty()) return;
    fail(Cause::unavailable,
         handles_.begin()->second == Kind::imported
             ? "the driver cannot restore a process that has imported memory: unmap the imports "
               "first"
             : "the driver cannot restore a process that has offloaded memory, or keeps host "
               "memory for a later offload");
  }

 private:
  std::mutex mutex_;
  std::multimap<CUmemGenericAllocationHandle, Kind> handles_;
  std::atomic<bool> has_any_{false};
};

}  // namespace vmm::detail
