#pragma once

// All of this needs the driver's lock.

#include <cuda.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

/// It is never deleted, so a stale handle is still recognised.
struct CUctx_st {
  int device = 0;
  bool is_primary = false;
  bool active = false;
  unsigned flags = 0;
  unsigned references = 0;  ///< Of a primary context. A reset keeps them.
  unsigned long long id = 0;
  std::size_t heap_bytes = 0;  ///< The device memory that its heap limit has taken.
  std::map<CUlimit, std::size_t> limits = {};
  std::set<CUcontext> peers = {};  ///< The contexts whose memory it can access.
  /// Its host functions run one at a time, so one that blocks holds up those of other streams.
  std::shared_ptr<std::mutex> host_function_turn = std::make_shared<std::mutex>();
  CUstream legacy_stream = nullptr;
  std::map<std::thread::id, CUstream> per_thread_streams = {};
};

namespace vmm::cuda_stand_in {

/// Refuses unless the handle is that of a context which has not been destroyed.
CUctx_st& context_of(CUcontext handle);

/// The same for the thread's current context.
CUctx_st& current_context();

/// The current context if `handle` is null.
CUctx_st& context_or_current(CUcontext handle);

/// For the calls that need no context, but are refused in a destroyed one.
void require_no_destroyed_context();

inline int current_device() { return current_context().device; }

}  // namespace vmm::cuda_stand_in
