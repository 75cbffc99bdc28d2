// Contexts, captures and polling.

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// For a call in which the driver takes memory of its own, and does not say how much.
CUresult forward_with_room(const DriverCall& call, int device, std::size_t guess) {
  const CUresult result = call.forward();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw Shortage{device, guess};
  return result;
}

CUresult retain_primary_context(Program& /*program*/, const DriverCall& call) {
  return forward_with_room(call, call.get<int>(1), Program::context_bytes);
}

CUresult reset_primary_context(Program& program, const DriverCall& call) {
  program.objects.forget(program.device(call.get<int>(0)));
  return call.forward();
}

CUresult create_context(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.contexts.add(call.result<CUcontext>(0));
  return CUDA_SUCCESS;
}

/// Each version of the call has the device at another index.
template <std::size_t device_index>
CUresult create_context_with_room(Program& program, const DriverCall& call) {
  const CUresult result =
      forward_with_room(call, call.get<int>(device_index), Program::context_bytes);
  if (result == CUDA_SUCCESS) program.objects.contexts.add(call.result<CUcontext>(0));
  return result;
}

CUresult destroy_context(Program& program, const DriverCall& call) {
  auto* const context = call.get<CUcontext>(0);
  call.pass_on();
  program.objects.contexts.remove(context);
  program.objects.allocations.forget_if(
      [&](const Allocation& each) { return each.own_context == context; });
  return CUDA_SUCCESS;
}

/// Memory of the arena has rights of its own.
CUresult enable_peer_access(Program& program, const DriverCall& call) {
  call.pass_on();
  const int user = current_device();
  check(REAL(cuCtxPushCurrent)(call.get<CUcontext>(0)), "cuCtxPushCurrent");
  const AtEnd pop{[] { REAL(cuCtxPopCurrent)(nullptr); }};
  for (const char* tag : {large_tag, pooled_tag, shared_tag}) {
    program.device(current_device()).grant_access(tag, user);
  }
  return CUDA_SUCCESS;
}

CUresult begin_capture(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.contexts.set_capturing(call.stream(0), true);
  return CUDA_SUCCESS;
}

/// A capture can end although the call fails.
CUresult end_capture(Program& program, const DriverCall& call) {
  const CUresult result = call.forward();
  if (!Contexts::is_capturing(call.stream(0)))
    program.objects.contexts.set_capturing(call.stream(0), false);
  program.objects.allocations.free_postponed();
  return result;
}

CUresult destroy_stream(Program& program, const DriverCall& call) {
  program.objects.contexts.set_capturing(call.stream(0), false);
  return call.forward();
}

/// A program that polls for work which is still running is not idle.
CUresult poll_for_work(Program& program, const DriverCall& call) {
  const CUresult result = call.forward();
  if (result == CUDA_ERROR_NOT_READY) program.gate.note_use();
  return result;
}

}  // namespace

Handlers context_handlers() {
  return {{"cuDevicePrimaryCtxRetain", retain_primary_context},
          {"cuDevicePrimaryCtxReset*", reset_primary_context},
          {"cuCtxCreate*", create_context},
          {"cuCtxCreate_v2", create_context_with_room<2>},
          {"cuCtxCreate_v3", create_context_with_room<4>},
          {"cuCtxCreate_v4", create_context_with_room<3>},
          {"cuCtxDestroy*", destroy_context},
          {"cuCtxEnablePeerAccess", enable_peer_access},
          {"cuStreamBeginCapture*", begin_capture},
          {"cuStreamEndCapture", end_capture},
          {"cuStreamDestroy*", destroy_stream},
          {"cuStreamQuery", poll_for_work},
          {"cuEventQuery", poll_for_work}};
}

}  // namespace vmm::run
