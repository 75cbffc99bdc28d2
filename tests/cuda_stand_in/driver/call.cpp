#include "cuda_stand_in/driver/call.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <new>

namespace vmm::cuda_stand_in {
namespace {

struct Refusal {
  CUresult code;
};

std::atomic<bool> initialized{false};
std::atomic<bool> forked{false};
std::atomic<bool> faulted{false};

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

CUresult serve(const std::function<void(DriverLock&)>& body) {
  if (!initialized || forked) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    DriverLock lock{immortal<std::mutex>()};
    for (CUprocessState state{}; (state = process_state()) != CU_PROCESS_STATE_RUNNING;) {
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

CUresult serve(const std::function<void()>& body) {
  return serve([&](DriverLock& /*unused*/) { body(); });
}

void refuse(CUresult code) { throw Refusal{code}; }

void record_fault(const std::string& reason) {
  if (faulted.exchange(true)) return;
  std::fprintf(stderr, "CUDA stand-in: illegal memory access: %s\n", reason.c_str());
}

bool has_faulted() { return faulted; }

}  // namespace vmm::cuda_stand_in
