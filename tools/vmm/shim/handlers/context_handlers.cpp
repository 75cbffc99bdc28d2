// Contexts, peer access, captures and polling.

#include <mutex>
#include <optional>
#include <vector>

#include "shim/handlers/handlers.hpp"
#include "shim/libvmm_references.hpp"

namespace vmm::run {
namespace {

using ContextKind = Contexts::Context::Kind;

/// The driver takes memory for a context, and does not say how much.
void make_context(Program& program, const DriverCall& call, int ordinal) {
  if (ordinal < 0 || ordinal >= program.objects.device_count()) return call.pass_on();
  const Device& device = program.device(ordinal);
  program.objects.with_room(
      device, 0, [&] { check(call.forward(), "the driver", device, Program::context_bytes); });
}

/// The program's own, and those of its green contexts and its arenas.
int references_to_primary(const Contexts& contexts, int device) {
  auto count = static_cast<int>(contexts.list(ContextKind::green, device).size());
  count += LibvmmReferences::count(device);
  for (CUcontext primary : contexts.list(ContextKind::primary, device)) {
    count += contexts.find(primary).value().references;
  }
  return count;
}

/// A context can be active by a reference that went round the shim, as one does that was
/// taken through the driver's full path. It is counted, so that no other release is taken for the
/// last.
void count_unseen_reference(Program& program, int ordinal) {
  if (references_to_primary(program.objects.contexts, ordinal) != 0) return;
  if (CUcontext primary = program.device(ordinal).active_context())
    program.objects.contexts.retain(primary, ContextKind::primary, ordinal);
}

CUresult retain_primary_context(Program& program, const DriverCall& call) {
  const std::lock_guard lock{program.objects.primary_mutex};
  count_unseen_reference(program, call.get<int>(1));
  make_context(program, call, call.get<int>(1));
  program.objects.contexts.retain(call.result<CUcontext>(0), ContextKind::primary,
                                  call.get<int>(1));
  return CUDA_SUCCESS;
}

void forget_context(Program& program, CUcontext context) {
  program.before_context_ends(context);
  program.objects.forget(context);
}

/// What the context owns goes first, so that a sleeping program wakes only for what outlives it.
template <class End>
CUresult end_primary_context(Program& program, Device& device, End end_in_driver) {
  for (CUcontext green : program.objects.contexts.list(ContextKind::green, device.ordinal())) {
    program.objects.forget(green);
  }
  if (CUcontext primary = device.active_context()) forget_context(program, primary);
  CUresult result = CUDA_SUCCESS;
  program.run(Need::memory, [&] {
    if (CUcontext primary = device.active_context()) program.before_context_ends(primary);
    program.objects.update_peer_access();
    result = program.objects.close_arena(device, end_in_driver);
  });
  return result;
}

CUresult reset_primary_context(Program& program, const DriverCall& call) {
  const std::lock_guard lock{program.objects.primary_mutex};
  return end_primary_context(program, program.device(call.get<int>(0)),
                             [&] { return call.forward(); });
}

/// Makes a call that drops a reference. The last one ends the context, which the driver does not do
/// by itself once an arena has held one.
CUresult drop_reference(Program& program, const DriverCall& call, Device& device) {
  if (references_to_primary(program.objects.contexts, device.ordinal()) != 1) return call.forward();
  return end_primary_context(program, device, [&] {
    const CUresult result = call.forward();
    if (result == CUDA_SUCCESS && device.context() != nullptr)
      check(REAL(cuDevicePrimaryCtxReset)(device.ordinal()), "cuDevicePrimaryCtxReset");
    return result;
  });
}

/// The first version of the call succeeds without a reference.
template <CUresult WithoutReference>
CUresult release_primary_context(Program& program, const DriverCall& call) {
  if (program.sleeper.is_exiting()) return call.forward();
  Contexts& contexts = program.objects.contexts;
  Device& device = program.device(call.get<int>(0));
  const std::lock_guard lock{program.objects.primary_mutex};
  const std::vector<CUcontext> held = contexts.list(ContextKind::primary, device.ordinal());
  if (held.empty()) return device.context() != nullptr ? WithoutReference : call.forward();
  check(drop_reference(program, call, device), "cuDevicePrimaryCtxRelease");
  contexts.release(held.front());
  return CUDA_SUCCESS;
}

/// Green contexts are of CUDA 12.4, and the toolkit may be older. Null if it is none.
CUcontext context_of_green(void* green) {
  using Convert = CUresult (*)(CUcontext*, void*);
  static const auto convert =
      reinterpret_cast<Convert>(function_in(driver(), "cuCtxFromGreenCtx", not_supported));
  CUcontext context = nullptr;
  return convert(&context, green) == CUDA_SUCCESS ? context : nullptr;
}

CUresult create_green_context(Program& program, const DriverCall& call) {
  const std::lock_guard lock{program.objects.primary_mutex};
  count_unseen_reference(program, call.get<int>(2));
  make_context(program, call, call.get<int>(2));
  program.objects.contexts.retain(context_of_green(call.result<void*>(0)), ContextKind::green,
                                  call.get<int>(2));
  return CUDA_SUCCESS;
}

CUresult destroy_green_context(Program& program, const DriverCall& call) {
  if (program.sleeper.is_exiting()) return call.forward();
  const std::lock_guard lock{program.objects.primary_mutex};
  CUcontext context = context_of_green(call.get<void*>(0));
  const std::optional<Contexts::Context> known = program.objects.contexts.find(context);
  if (!known) return call.forward();
  program.objects.forget(context);
  check(drop_reference(program, call, program.device(known->device)), "cuGreenCtxDestroy");
  program.objects.contexts.remove(context);
  return CUDA_SUCCESS;
}

/// For a version of the call whose other arguments are not known.
CUresult create_context(Program& program, const DriverCall& call) {
  call.pass_on();
  CUcontext context = call.result<CUcontext>(0);
  program.objects.contexts.retain(context, ContextKind::created, device_of(context));
  return CUDA_SUCCESS;
}

template <std::size_t DeviceIndex>
CUresult create_context_with_room(Program& program, const DriverCall& call) {
  make_context(program, call, call.get<int>(DeviceIndex));
  program.objects.contexts.retain(call.result<CUcontext>(0), ContextKind::created,
                                  call.get<int>(DeviceIndex));
  return CUDA_SUCCESS;
}

CUresult destroy_context(Program& program, const DriverCall& call) {
  auto* const context = call.get<CUcontext>(0);
  if (program.objects.contexts.is(context, ContextKind::created)) {
    forget_context(program, context);
    program.objects.contexts.remove(context);
    program.objects.update_peer_access();
  }
  return call.forward();
}

CUresult attach_context(Program& program, const DriverCall& call) {
  call.pass_on();
  CUcontext context = call.result<CUcontext>(0);
  if (program.objects.contexts.is(context, ContextKind::created))
    program.objects.contexts.retain(context, ContextKind::created, current_device());
  return CUDA_SUCCESS;
}

CUresult detach_context(Program& program, const DriverCall& call) {
  auto* const context = call.get<CUcontext>(0);
  const std::optional<Contexts::Context> known = program.objects.contexts.find(context);
  if (!known || known->kind != ContextKind::created || context != current_context())
    return call.forward();
  if (known->references == 1) return destroy_context(program, call);
  call.pass_on();
  program.objects.contexts.release(context);
  return CUDA_SUCCESS;
}

CUresult enable_peer_access(Program& program, const DriverCall& call) {
  call.pass_on();
  auto* const owner = call.get<CUcontext>(0);
  program.objects.contexts.add_peer(owner, current_context(), current_device());
  try {
    program.objects.update_peer_access();
  } catch (const Failure&) {
    program.objects.contexts.remove_peer(owner, current_context());
    REAL(cuCtxDisablePeerAccess)(owner);
    throw;
  }
  return CUDA_SUCCESS;
}

CUresult disable_peer_access(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.contexts.remove_peer(call.get<CUcontext>(0), current_context());
  program.objects.captures.wait_for(current_context());
  program.objects.update_peer_access();
  return CUDA_SUCCESS;
}

CUresult begin_capture(Program& program, const DriverCall& call) {
  return program.objects.captures.begin(call.stream(0), [&] { return call.forward(); });
}

/// A capture can end although the call fails.
CUresult end_capture(Program& program, const DriverCall& call) {
  const CUresult result = call.forward();
  if (!program.objects.captures.involve(call.stream(0)))
    program.objects.captures.end(call.stream(0));
  return result;
}

CUresult end_capture_for_graphics(Program& program, const DriverCall& call) {
  call.pass_on();
  program.objects.note_unseen_work();
  program.objects.captures.end(call.stream(0));
  return CUDA_SUCCESS;
}

CUresult destroy_stream(Program& program, const DriverCall& call) {
  const bool was_capturing = program.objects.captures.involve(call.stream(0));
  call.pass_on();
  if (was_capturing) program.objects.captures.end(call.stream(0));
  return CUDA_SUCCESS;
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
          {"cuDevicePrimaryCtxRelease*", release_primary_context<CUDA_ERROR_INVALID_CONTEXT>},
          {"cuDevicePrimaryCtxRelease", release_primary_context<CUDA_SUCCESS>},
          {"cuDevicePrimaryCtxReset*", reset_primary_context},
          {"cuGreenCtxCreate", create_green_context},
          {"cuGreenCtxDestroy", destroy_green_context},
          {"cuCtxCreate*", create_context},
          {"cuCtxCreate_v2", create_context_with_room<2>},
          {"cuCtxCreate_v3", create_context_with_room<4>},
          {"cuCtxCreate_v4", create_context_with_room<3>},
          {"cuGLCtxCreate*", create_context},
          {"cuVDPAUCtxCreate*", create_context},
          {"cuCtxDestroy*", destroy_context},
          {"cuCtxAttach", attach_context},
          {"cuCtxDetach", detach_context},
          {"cuCtxEnablePeerAccess", enable_peer_access},
          {"cuCtxDisablePeerAccess", disable_peer_access},
          {"cuStreamBeginCapture*", begin_capture},
          {"cuStreamBeginRecaptureToGraph*", begin_capture},
          {"cuStreamEndCapture", end_capture},
          {"cuStreamEndCaptureToCig", end_capture_for_graphics},
          {"cuStreamDestroy*", destroy_stream},
          {"cuStreamQuery", poll_for_work},
          {"cuEventQuery", poll_for_work}};
}

}  // namespace vmm::run
