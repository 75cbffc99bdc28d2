// The checkpoint of a process. Its memory leaves the capacity, though the bytes stay where they
// are.

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/physical_memory.hpp"
#include "stand_ins/cuda/driver/settings.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// As on a GPU, a restore that has run out of memory can never be tried again.
bool has_restore_failed = false;

CUresult change_state(int process, CUprocessState from, CUprocessState to) {
  if (process != ::getpid()) return CUDA_ERROR_INVALID_VALUE;
  return process_state().compare_exchange_strong(from, to) ? CUDA_SUCCESS
                                                           : CUDA_ERROR_ILLEGAL_STATE;
}

}  // namespace

extern "C" {

CUresult cuCheckpointProcessGetState(int /*process*/, CUprocessState* state) {
  count_call();
  *state = process_state();
  return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessLock(int process, CUcheckpointLockArgs* /*arguments*/) {
  count_call();
  return change_state(process, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessCheckpoint(int process, CUcheckpointCheckpointArgs* /*arguments*/) {
  count_call();
  if (!settings().supports_checkpoints) return CUDA_ERROR_NOT_SUPPORTED;
  const DriverLock lock{immortal<std::mutex>()};
  const CUresult result =
      change_state(process, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
  if (result != CUDA_SUCCESS) return result;
  capacity().put_aside();
  ::mprotect(page_of_semaphores(), 1, PROT_NONE);
  return result;
}

CUresult cuCheckpointProcessRestore(int process, CUcheckpointRestoreArgs* /*arguments*/) {
  count_call();
  const DriverLock lock{immortal<std::mutex>()};
  if (has_restore_failed) return CUDA_ERROR_OPERATING_SYSTEM;
  if (PhysicalMemory::is_any_unrestorable()) return CUDA_ERROR_NOT_SUPPORTED;  // As on a GPU.
  const bool is_restorable =
      process == ::getpid() && process_state() == CU_PROCESS_STATE_CHECKPOINTED;
  has_restore_failed = is_restorable && !capacity().take_back();
  if (has_restore_failed) return CUDA_ERROR_OUT_OF_MEMORY;
  if (is_restorable) ::mprotect(page_of_semaphores(), 1, PROT_READ);
  return change_state(process, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessUnlock(int process, CUcheckpointUnlockArgs* /*arguments*/) {
  count_call();
  const CUresult result = change_state(process, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
  process_state().notify_all();
  return result;
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
