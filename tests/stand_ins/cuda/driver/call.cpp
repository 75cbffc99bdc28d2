#include "stand_ins/cuda/driver/call.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <new>

#include "stand_ins/cuda/controls.hpp"

namespace vmm::cuda_stand_in {
namespace {

struct Refusal {
  CUresult code;
};

std::atomic<bool> initialized{false};
std::atomic<bool> forked{false};
std::atomic<bool> faulted{false};
std::atomic<long> calls_until_hold{0};  ///< Zero or less unless a call is to be held.
std::atomic<bool> holds_call{false};
std::atomic<bool> is_call_waiting{false};

}  // namespace

ThreadState& this_thread() {
  // A `thread_local` object would be destroyed before the exit handlers that call the driver.
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    ::pthread_key_create(&made, [](void* state) { delete static_cast<ThreadState*>(state); });
    return made;
  }();
  if (::pthread_getspecific(key) == nullptr) ::pthread_setspecific(key, new ThreadState);
  return *static_cast<ThreadState*>(::pthread_getspecific(key));
}

CUresult initialize() {
  if (!initialized.exchange(true)) ::pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

std::atomic<CUprocessState>& process_state() {
  static std::atomic<CUprocessState> state{CU_PROCESS_STATE_RUNNING};
  return state;
}

void count_call() {
  if (!holds_call || --calls_until_hold != 0) return;
  is_call_waiting = true;
  while (holds_call && calls_until_hold <= 0) ::usleep(500);
  is_call_waiting = false;
}

CUresult serve(const std::function<void(DriverLock&)>& body, InCheckpoint in_checkpoint) {
  if (!initialized || forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (this_thread().is_in_host_function) return CUDA_ERROR_NOT_PERMITTED;
  count_call();
  try {
    DriverLock lock{immortal<std::mutex>()};
    for (CUprocessState state{}; in_checkpoint == InCheckpoint::waits &&
                                 (state = process_state()) != CU_PROCESS_STATE_RUNNING;) {
      lock.unlock();
      process_state().wait(state);
      lock.lock();
    }
    body(lock);
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.code;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "CUDA stand-in: %s\n", error.what());
    return CUDA_ERROR_UNKNOWN;
  }
}

CUresult serve(const std::function<void()>& body, InCheckpoint in_checkpoint) {
  return serve([&](DriverLock& /*unused*/) { body(); }, in_checkpoint);
}

void crash_if_checkpointed() {
  if (!forked) static_cast<void>(*static_cast<const volatile char*>(page_of_semaphores()));
}

void* page_of_semaphores() {
  static void* const page = ::mmap(nullptr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return page;
}

void refuse(CUresult code) { throw Refusal{code}; }

unsigned long long next_id() {
  static unsigned long long last = 0;
  return ++last;
}

void record_fault(const std::string& reason) {
  if (faulted.exchange(true)) return;
  std::fprintf(stderr, "CUDA stand-in: illegal memory access: %s\n", reason.c_str());
}

bool has_faulted() { return faulted; }

extern "C" {

void cuda_stand_in_hold_call(unsigned n) {
  calls_until_hold = n;
  holds_call = true;
}

void cuda_stand_in_release_call() { holds_call = false; }

int cuda_stand_in_is_call_held() { return holds_call && is_call_waiting ? 1 : 0; }

}  // extern "C"

}  // namespace vmm::cuda_stand_in
