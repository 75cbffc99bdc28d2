// The calls that hand memory to another process or device. It then stays resident.

#include <bit>
#include <optional>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

CUresult get_ipc_handle(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(1);
  const std::optional<Buffer> buffer = program.objects.allocations.find(address);
  if (!buffer) return call.forward();  // The driver refuses all else that the shim has mapped.
  auto& result = call.result<CUipcMemHandle>(0);
  current_device();  // It throws if the thread has no context.
  program.objects.require_on_device(buffer->block);
  program.objects.share(buffer->range);
  result =
      std::bit_cast<CUipcMemHandle>(IpcHandle{.owner = Token{program.registration.id()},
                                              .range = buffer->range,
                                              .id = buffer->id,
                                              .offset = buffer->range.start - buffer->block.start});
  return CUDA_SUCCESS;
}

struct OpenArguments {
  CUipcMemHandle handle;
  unsigned flags;
};

/// Where a struct that is passed by value lies is for the compiler to know. This copies the later
/// arguments to where the first one points.
CUresult copy_arguments(OpenArguments* copy, CUipcMemHandle handle, unsigned flags) {
  *copy = {handle, flags};
  return CUDA_SUCCESS;
}

CUresult import_from_driver(Program& program, const DriverCall& call) {
  const CUresult result = call.forward();
  if (result == CUDA_SUCCESS) program.objects.note_import();
  return result;
}

CUresult open_ipc_handle(Program& program, const DriverCall& call) {
  OpenArguments given{};
  DriverCall copying = call;
  copying.real = reinterpret_cast<void*>(copy_arguments);
  check(copying.forward_with(0, reinterpret_cast<Word>(&given)), "cuIpcOpenMemHandle");
  const auto handle = std::bit_cast<IpcHandle>(given.handle);
  if (handle.mark != IpcHandle::own_mark) return import_from_driver(program, call);
  auto& address = call.result<CUdeviceptr>(0);
  if (given.flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  if (handle.owner.view() == program.registration.id()) return CUDA_ERROR_INVALID_CONTEXT;
  address =
      program.objects.imports.open(handle, program.device(current_device()), current_context());
  return CUDA_SUCCESS;
}

CUresult close_ipc_handle(Program& program, const DriverCall& call) {
  return program.objects.imports.close(call.get<CUdeviceptr>(0)) ? CUDA_SUCCESS : call.forward();
}

/// For a call that shares the memory of the handle in one of its arguments.
template <std::size_t Index>
CUresult share_handle(Program& program, const DriverCall& call) {
  const auto handle = call.get<Handle>(Index);
  if (!Handles::is_substitute(handle)) return call.forward();
  return call.forward_with(Index, program.objects.handles.share(handle));
}

/// An arena's memory can always be exported, whatever the program has asked for.
CUresult export_handle(Program& program, const DriverCall& call) {
  const auto handle = call.get<Handle>(1);
  if (!Handles::is_substitute(handle)) return call.forward();
  const auto type = call.get<CUmemAllocationHandleType>(2);
  const bool is_valid = call.get<void*>(0) != nullptr && call.get<Word>(3) == 0 &&
                        type != CU_MEM_HANDLE_TYPE_NONE &&
                        type == program.objects.handles.properties(handle).requestedHandleTypes;
  return is_valid ? share_handle<1>(program, call) : CUDA_ERROR_INVALID_VALUE;
}

/// For a call that shares an address and, in the next argument, a size. The driver refuses one kind
/// of allocation, but takes all of the shim's for mappings.
template <std::size_t Index, Buffer::Kind Refused>
CUresult share_range(Program& program, const DriverCall& call) {
  const Range range{call.get<CUdeviceptr>(Index), call.get<std::size_t>(Index + 1)};
  const std::optional<Buffer> buffer = program.objects.find_allocation(range.start);
  if (buffer ? buffer->kind == Refused : program.objects.owns({range.start, 1}))
    return CUDA_ERROR_INVALID_VALUE;
  program.objects.require_on_device(range);
  call.pass_on();
  program.objects.share(range);
  return CUDA_SUCCESS;
}

CUresult only_forward(Program& /*program*/, const DriverCall& call) { return call.forward(); }

/// For a call whose first argument is a multicast object. A substitute there crashes the driver.
template <Handler Next = only_forward>
CUresult use_multicast(Program& program, const DriverCall& call) {
  return Handles::is_substitute(call.get<Handle>(0)) ? CUDA_ERROR_INVALID_VALUE
                                                     : Next(program, call);
}

}  // namespace

Handlers sharing_handlers() {
  return {{"cuIpcGetMemHandle", get_ipc_handle},
          {"cuIpcOpenMemHandle*", open_ipc_handle},
          {"cuIpcCloseMemHandle", close_ipc_handle},
          {"cuImportExternalMemory", import_from_driver},
          {"cuMemImportFromShareableHandle", import_from_driver},
          {"cuMemPoolImportPointer", import_from_driver},
          {"cuMemExportToShareableHandle", export_handle},
          {"cuMulticastAddDevice", use_multicast<>},
          {"cuMulticastUnbind", use_multicast<>},
          {"cuMulticastBindMem", use_multicast<share_handle<2>>},
          {"cuMulticastBindMem_v2", use_multicast<share_handle<3>>},
          {"cuMulticastBindAddr", use_multicast<share_range<2, Buffer::Kind::plain>>},
          {"cuMulticastBindAddr_v2", use_multicast<share_range<3, Buffer::Kind::plain>>},
          {"cuLogicalEndpointBindMem", share_handle<3>},
          {"cuLogicalEndpointBindAddr", share_range<3, Buffer::Kind::plain>},
          {"cuMemGetHandleForAddressRange", share_range<1, Buffer::Kind::pooled>}};
}

}  // namespace vmm::run
