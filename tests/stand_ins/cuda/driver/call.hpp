#pragma once

// What every entry point of the driver shares: the lock, errors and the calling thread's state.

#include <cuda.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <type_traits>
#include <vector>

#include "stand_ins/immortal.hpp"

namespace vmm::cuda_stand_in {

struct ThreadState {
  std::vector<CUcontext> contexts;  ///< The last is current.
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool is_in_host_function = false;            ///< Then its calls are not permitted.
  CUstream default_stream = CU_STREAM_LEGACY;  ///< What a null stream means in the current call.
};

ThreadState& this_thread();

/// Guards all of the driver's tables. It is unlocked for every wait.
using DriverLock = std::unique_lock<std::mutex>;

/// Marks the driver as initialised. In a child forked after this, every call is refused.
CUresult initialize();

std::atomic<CUprocessState>& process_state();

/// Counts a call of the driver, and waits if it is the one that `cuda_stand_in_hold_call` named.
void count_call();

/// What a call does while a checkpoint has locked the process.
enum class InCheckpoint { waits, answers };

/// Runs the body of an entry point under the lock.
CUresult serve(const std::function<void(DriverLock&)>& body,
               InCheckpoint in_checkpoint = InCheckpoint::waits);
CUresult serve(const std::function<void()>& body, InCheckpoint in_checkpoint = InCheckpoint::waits);

/// For a query of work, or a wait for it. Driver 580 lets those through during a checkpoint, and
/// they read memory that has been unmapped.
void crash_if_checkpointed();
/// What those calls read.
void* page_of_semaphores();

/// Ends the entry point with `code`.
[[noreturn]] void refuse(CUresult code);

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) refuse(otherwise);
}

/// Writes an answer to where the caller asked for it.
template <class T>
void store(T* place, std::type_identity_t<T> answer) {
  require(place != nullptr);
  *place = answer;
}

/// A number that no other buffer or mapping of the process has. It needs the driver's lock.
unsigned long long next_id();

/// Records an illegal access, which lasts until the process ends, and prints the first one.
void record_fault(const std::string& reason);
bool has_faulted();

inline void require_no_fault() { require(!has_faulted(), CUDA_ERROR_ILLEGAL_ADDRESS); }

}  // namespace vmm::cuda_stand_in
