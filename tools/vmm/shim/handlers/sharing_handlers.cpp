// The calls that hand memory to another process or to a network card. It then stays resident.

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// What a `CUipcMemHandle` holds for memory of an arena, which the driver's IPC does not cover.
struct IpcHandle {
  static constexpr std::string_view own_mark = "vmm run, version 1";

  Token mark{own_mark};
  Token owner;
  CUdeviceptr address = 0;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

/// The memory of other processes that is mapped here.
class Imports {
 public:
  static Imports& all() {
    static auto* const imports = new Imports;
    return *imports;
  }

  /// As with the driver, opening a handle again gives the same address, and needs its own close.
  CUdeviceptr open(const IpcHandle& handle, Device& device) {
    const std::lock_guard lock{mutex_};
    for (auto& [address, known] : by_address_) {
      const bool is_same =
          known.handle.owner == handle.owner && known.handle.address == handle.address;
      if (!is_same || known.device != &device) continue;
      ++known.uses;
      return address;
    }
    vmm_import* imported = fetch(handle, device);
    const CUdeviceptr address = address_of(LIBVMM(vmm_import_data)(imported));
    by_address_[address] = {handle, &device, imported};
    return address;
  }

  /// False if it is no such memory.
  bool close(CUdeviceptr address) {
    const std::lock_guard lock{mutex_};
    const auto found = by_address_.find(address);
    if (found == by_address_.end()) return false;
    if (--found->second.uses == 0)
      LIBVMM(vmm_import_destroy)(by_address_.extract(found).mapped().imported);
    return true;
  }

  /// The start and the size of the one that has `address`.
  std::optional<std::pair<CUdeviceptr, std::size_t>> range_around(CUdeviceptr address) {
    const std::lock_guard lock{mutex_};
    for (const auto& [start, known] : by_address_) {
      const std::size_t size = LIBVMM(vmm_import_size)(known.imported);
      if (address - start < size) return std::pair{start, size};
    }
    return std::nullopt;
  }

 private:
  struct Import {
    IpcHandle handle;
    const Device* device;
    vmm_import* imported;
    int uses = 1;
  };

  static vmm_import* fetch(const IpcHandle& handle, Device& device) {
    const Time deadline = now() + settings().timeout;
    const std::optional<Channel> owner = Channel::connect(std::string{handle.owner.view()});
    if (owner) owner->send(Request{.command = Command::export_buffer, .address = handle.address});
    const auto reply =
        owner ? owner->receive<Reply>([&] { return now() < deadline; }) : std::nullopt;
    if (!reply || !reply->error.view().empty()) {
      throw Failure{CUDA_ERROR_INVALID_HANDLE, "the memory or its owner has gone"};
    }
    vmm_import* imported = nullptr;
    check(LIBVMM(vmm_import_buffer)(device.open_arena(), owner->socket(), VMM_ACCESS_READ_WRITE,
                                    &imported));
    return imported;
  }

  std::mutex mutex_;
  std::map<CUdeviceptr, Import> by_address_;
};

CUresult get_ipc_handle(Program& program, const DriverCall& call) {
  const std::optional<Allocation> allocation =
      program.objects.allocations.find_in_arena(call.get<CUdeviceptr>(1));
  if (!allocation) return call.forward();
  auto& result = call.result<CUipcMemHandle>(0);
  program.objects.allocations.share(*allocation);
  const IpcHandle handle{.owner = Token{program.registration.id()}, .address = allocation->address};
  result = {};
  std::memcpy(&result, &handle, sizeof handle);
  return CUDA_SUCCESS;
}

/// Where a struct that is passed by value lies is for the compiler to know. This puts a copy of
/// the handle in the place of the first argument.
CUresult copy_handle(CUipcMemHandle* copy, CUipcMemHandle handle, unsigned /*flags*/) {
  *copy = handle;
  return CUDA_SUCCESS;
}

CUresult import_from_driver(Program& program, const DriverCall& call) {
  const CUresult result = call.forward();
  if (result == CUDA_SUCCESS) program.objects.note_import();
  return result;
}

CUresult open_ipc_handle(Program& program, const DriverCall& call) {
  CUipcMemHandle given{};
  Call copying = call;  // NOLINT(cppcoreguidelines-slicing)
  copying.words[0] = reinterpret_cast<Word>(&given);
  copying.forward_to(reinterpret_cast<void*>(copy_handle));
  IpcHandle handle;
  std::memcpy(static_cast<void*>(&handle), &given, sizeof handle);
  if (handle.mark.view() != IpcHandle::own_mark) return import_from_driver(program, call);
  if (handle.owner.view() == program.registration.id()) return CUDA_ERROR_INVALID_CONTEXT;
  auto& address = call.result<CUdeviceptr>(0);
  address = Imports::all().open(handle, program.device(current_device()));
  return CUDA_SUCCESS;
}

CUresult close_ipc_handle(Program& /*program*/, const DriverCall& call) {
  return Imports::all().close(call.get<CUdeviceptr>(0)) ? CUDA_SUCCESS : call.forward();
}

/// The driver would give one chunk of a buffer. Programs ask this to find an offset to share.
CUresult get_address_range(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(2);
  auto range = Imports::all().range_around(address);
  if (const auto allocation = program.objects.allocations.find_in_arena(address)) {
    range = {allocation->address, allocation->size};
  } else if (const auto mapping = program.objects.handles.find_mapping(address)) {
    range = {mapping->address, mapping->memory->size};
  }
  if (!range) return call.forward();
  if (auto* start = call.get<CUdeviceptr*>(0)) *start = range->first;
  if (auto* size = call.get<std::size_t*>(1)) *size = range->second;
  return CUDA_SUCCESS;
}

void share_buffer_at(Program& program, CUdeviceptr address) {
  if (const auto allocation = program.objects.allocations.find_in_arena(address))
    program.objects.allocations.share(*allocation);
}

/// For a call that shares the memory of the handle in one of its arguments.
template <std::size_t Argument>
CUresult share_handle(Program& program, const DriverCall& call) {
  const auto memory = program.objects.handles.find(call.get<Handle>(Argument));
  if (!memory) return call.forward();
  const RetainedHandle real{memory->device(), memory->buffer};
  if (real.size() != memory->size) {
    warn("a handle of " + format_size(memory->size) + " cannot be shared: the most is " +
         format_size(real.size()));
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  share_buffer_at(program, memory->buffer);
  DriverCall translated = call;
  translated.words[Argument] = real.get();
  return translated.forward();
}

/// The same for an address and, in the next argument, a size.
template <std::size_t Argument>
CUresult share_range(Program& program, const DriverCall& call) {
  const auto start = call.get<CUdeviceptr>(Argument);
  share_buffer_at(program, start);
  for (CUdeviceptr next = start; next - start < call.get<std::size_t>(Argument + 1);) {
    const std::optional<Handles::Mapping> mapping = program.objects.handles.find_mapping(next);
    if (!mapping) break;
    share_buffer_at(program, mapping->memory->buffer);
    next = mapping->address + mapping->memory->size;
  }
  return call.forward();
}

/// The one attribute that can be set comes before a registration with a network card.
CUresult set_pointer_attribute(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(2);
  const std::optional<Handles::Mapping> mapping = program.objects.handles.find_mapping(address);
  share_buffer_at(program, mapping ? mapping->memory->buffer : address);
  return call.forward();
}

}  // namespace

Handlers sharing_handlers() {
  return {{"cuIpcGetMemHandle", get_ipc_handle},
          {"cuIpcOpenMemHandle*", open_ipc_handle},
          {"cuIpcCloseMemHandle", close_ipc_handle},
          {"cuMemGetAddressRange_v2", get_address_range},
          {"cuMemImportFromShareableHandle", import_from_driver},
          {"cuMemExportToShareableHandle", share_handle<1>},
          {"cuMulticastBindMem", share_handle<2>},
          {"cuMulticastBindMem_v2", share_handle<3>},
          {"cuMulticastBindAddr", share_range<2>},
          {"cuMulticastBindAddr_v2", share_range<3>},
          {"cuMemGetHandleForAddressRange", share_range<1>},
          {"cuPointerSetAttribute", set_pointer_attribute}};
}

}  // namespace vmm::run
