// Primary and created contexts, and each thread's stack of them.

#include "stand_ins/cuda/driver/contexts.hpp"

#include <algorithm>
#include <deque>

#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/events.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// It begins with the primary context of each device.
std::deque<CUctx_st>& all_contexts() {
  auto& contexts = immortal<std::deque<CUctx_st>>();
  for (auto device = static_cast<int>(contexts.size()); device < max_devices; ++device) {
    contexts.push_back({.device = device, .is_primary = true});
  }
  return contexts;
}

CUctx_st& primary_context(int device) {
  require_device(device);
  return all_contexts().at(static_cast<std::size_t>(device));
}

CUctx_st& known_context(CUcontext handle) {
  const auto is_it = [&](const CUctx_st& context) { return &context == handle; };
  require(std::ranges::any_of(all_contexts(), is_it), CUDA_ERROR_INVALID_CONTEXT);
  return *handle;
}

void require_context_flags(unsigned flags) { require((flags & ~unsigned{CU_CTX_FLAGS_MASK}) == 0); }

void activate(CUctx_st& context) {
  static unsigned long long last_id = 0;
  if (settings().context_bytes != 0) capacity().take(context.device, settings().context_bytes);
  context.active = true;
  context.id = ++last_id;
  context.limits = {{CU_LIMIT_STACK_SIZE, 1_KiB},
                    {CU_LIMIT_PRINTF_FIFO_SIZE, 8448_KiB},
                    {CU_LIMIT_MALLOC_HEAP_SIZE, 8_MiB}};
}

/// Handles, mappings, pools and stream-ordered memory belong to no context, and stay.
void deactivate(CUctx_st& context, DriverLock& lock) {
  wait_unlocked(ends_of(context), lock);
  if (!context.active) return;
  destroy_streams_of(context);
  destroy_events_of(context);
  free_allocations_of(context);
  capacity().give_back(context.device, settings().context_bytes + context.heap_bytes);
  for (CUctx_st& other : all_contexts()) other.peers.erase(&context);
  context = {
      .device = context.device, .is_primary = context.is_primary, .references = context.references};
}

}  // namespace

CUctx_st& context_of(CUcontext handle) {
  require(known_context(handle).active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *handle;
}

CUctx_st& current_context() {
  const auto& stack = this_thread().contexts;
  require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  require(stack.back()->active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *stack.back();
}

void require_no_destroyed_context() {
  if (!this_thread().contexts.empty()) current_context();
}

CUctx_st& context_or_current(CUcontext handle) {
  return handle != nullptr ? context_of(handle) : current_context();
}

extern "C" {

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve([&] {
    require(context != nullptr);
    CUctx_st& primary = primary_context(device);
    if (!primary.active) activate(primary);
    ++primary.references;
    *context = &primary;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return serve([&](DriverLock& lock) {
    CUctx_st& primary = primary_context(device);
    require(primary.references != 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--primary.references == 0) deactivate(primary, lock);
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return serve([&](DriverLock& lock) { deactivate(primary_context(device), lock); });
}

// The forms from before CUDA 11, whose names cuda.h hides. That release has nothing to refuse.
CUresult first_primary_release(CUdevice device) __asm__("cuDevicePrimaryCtxRelease");
CUresult first_primary_reset(CUdevice device) __asm__("cuDevicePrimaryCtxReset");

CUresult first_primary_release(CUdevice device) {
  const CUresult result = cuDevicePrimaryCtxRelease(device);
  return result == CUDA_ERROR_INVALID_CONTEXT ? CUDA_SUCCESS : result;
}

CUresult first_primary_reset(CUdevice device) { return cuDevicePrimaryCtxReset(device); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  const auto answer = [&] {
    store(flags, primary_context(device).flags);
    store(active, primary_context(device).active ? 1 : 0);
  };
  return serve(answer, InCheckpoint::answers);
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return serve([&] {
    require_context_flags(flags);
    primary_context(device).flags = flags;
  });
}

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams* /*parameters*/, unsigned flags,
                     CUdevice device) {
  return serve([&] {
    require(context != nullptr);
    require_device(device);
    require_context_flags(flags);
    CUctx_st created{.device = device, .flags = flags};
    activate(created);
    *context = &all_contexts().emplace_back(std::move(created));
    this_thread().contexts.push_back(*context);
  });
}

// NOLINTNEXTLINE(readability-identifier-naming)
CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  return cuCtxCreate(context, nullptr, flags, device);
}

// NOLINTNEXTLINE(readability-identifier-naming)
CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam* /*affinities*/, int /*count*/,
                        unsigned flags, CUdevice device) {
  return cuCtxCreate(context, nullptr, flags, device);
}

CUresult cuCtxDestroy(CUcontext handle) {
  return serve([&](DriverLock& lock) {
    require(handle != nullptr);
    require(!context_of(handle).is_primary, CUDA_ERROR_INVALID_CONTEXT);
    deactivate(*handle, lock);
    auto& stack = this_thread().contexts;
    if (!stack.empty() && stack.back() == handle) stack.pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const auto answer = [&] {
    const auto& stack = this_thread().contexts;
    store(context, stack.empty() ? nullptr : stack.back());
  };
  return serve(answer, InCheckpoint::answers);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  const auto answer = [&] {
    if (context != nullptr) known_context(context);
    auto& stack = this_thread().contexts;
    if (!stack.empty()) stack.pop_back();
    if (context != nullptr) stack.push_back(context);
  };
  return serve(answer, InCheckpoint::answers);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return serve([&] {
    require(context != nullptr);
    this_thread().contexts.push_back(&known_context(context));
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return serve([&] {
    auto& stack = this_thread().contexts;
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (context != nullptr) *context = stack.back();
    stack.pop_back();
  });
}

/// A destroyed context still has its device.
CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  const auto answer = [&] {
    const auto& stack = this_thread().contexts;
    if (context == nullptr && !stack.empty()) context = stack.back();
    store(device, known_context(context).device);
  };
  return serve(answer, InCheckpoint::answers);
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxGetFlags(unsigned* flags) {
  return serve([&] {
    const CUctx_st& context = current_context();
    store(flags, context.flags | (context.is_primary ? unsigned{CU_CTX_MAP_HOST} : 0U));
  });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return serve([&] { store(id, context_or_current(context).id); });
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned* version) {
  return serve([&] {
    require(context == nullptr || known_context(context).active, CUDA_ERROR_INVALID_CONTEXT);
    context_or_current(context);
    store(version, 3020U);
  });
}

/// A heap takes device memory that the program never sees.
CUresult cuCtxSetLimit(CUlimit limit, std::size_t size) {
  return serve([&] {
    CUctx_st& context = current_context();
    require(context.limits.contains(limit), CUDA_ERROR_UNSUPPORTED_LIMIT);
    if (limit == CU_LIMIT_MALLOC_HEAP_SIZE) {
      if (size > context.heap_bytes) {
        capacity().take(context.device, size - context.heap_bytes);
      } else {
        capacity().give_back(context.device, context.heap_bytes - size);
      }
      context.heap_bytes = size;
    }
    context.limits[limit] = size;
  });
}

CUresult cuCtxGetLimit(std::size_t* size, CUlimit limit) {
  return serve([&] {
    require(current_context().limits.contains(limit), CUDA_ERROR_UNSUPPORTED_LIMIT);
    store(size, current_context().limits.at(limit));
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return serve([&] {
    CUctx_st& context = current_context();
    require(flags == 0);
    require(are_peers(context.device, context_of(peer).device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(context.peers.insert(peer).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  return serve([&] {
    require(current_context().peers.erase(&context_of(peer)) == 1,
            CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
