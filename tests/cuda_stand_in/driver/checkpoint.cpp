// The checkpoint of a process. It follows the states, and moves no memory.

#include <cuda.h>
#include <unistd.h>

#include "cuda_stand_in/driver/call.hpp"
#include "cuda_stand_in/driver/settings.hpp"

namespace vmm::cuda_stand_in {
namespace {

CUresult change_state(int process, CUprocessState from, CUprocessState to) {
  if (process != ::getpid()) return CUDA_ERROR_INVALID_VALUE;
  return process_state().compare_exchange_strong(from, to) ? CUDA_SUCCESS
                                                           : CUDA_ERROR_ILLEGAL_STATE;
}

}  // namespace

extern "C" {

CUresult cuCheckpointProcessGetState(int /*process*/, CUprocessState* state) {
  *state = process_state();
  return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessLock(int process, CUcheckpointLockArgs* /*arguments*/) {
  return change_state(process, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessCheckpoint(int process, CUcheckpointCheckpointArgs* /*arguments*/) {
  if (!settings().supports_checkpoints) return CUDA_ERROR_NOT_SUPPORTED;
  return change_state(process, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
}

CUresult cuCheckpointProcessRestore(int process, CUcheckpointRestoreArgs* /*arguments*/) {
  return change_state(process, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessUnlock(int process, CUcheckpointUnlockArgs* /*arguments*/) {
  const CUresult result = change_state(process, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
  process_state().notify_all();
  return result;
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
