// Questions about an address. The driver answers first, so that it checks the call. What it says of
// an arena's mapping is then replaced by what it would say of the program's memory.

#include <cstdint>
#include <cstring>
#include <optional>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

// They are of CUDA 12.8, and the toolkit may be older.
constexpr int is_hw_decompress_capable = 21;
constexpr auto decompress_algorithms = static_cast<CUdevice_attribute>(136);

template <class T>
void write_to(void* data, T value) {
  std::memcpy(data, &value, sizeof value);
}

/// Writes an attribute that the driver gives differently for memory that is offloaded.
void hide_offloading(const Device& device, const Buffer& buffer, CUpointer_attribute attribute,
                     void* data) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return write_to<unsigned>(data, CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return write_to(data, buffer.device);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: return write_to<void*>(data, nullptr);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return write_to<unsigned>(
          data, buffer.kind == Buffer::Kind::plain
                    ? device.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
                    : buffer.is_rdma_capable);
    default: return;
  }
}

/// Writes an attribute in which the driver's answer would be wrong.
void correct(const Device& device, const Buffer& buffer, CUpointer_attribute attribute,
             void* data) {
  const bool is_mapped = buffer.kind == Buffer::Kind::mapped;
  const bool is_plain = buffer.kind == Buffer::Kind::plain;
  if (device.status().offloaded != 0) hide_offloading(device, buffer, attribute, data);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return write_to(data, buffer.id);
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: return write_to(data, buffer.block_id);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return write_to(data, buffer.block.start);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: return write_to(data, buffer.block.size);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return write_to<std::uint64_t>(data, buffer.handle_types);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      if (buffer.kind == Buffer::Kind::imported) write_to<unsigned>(data, 0);
      return;
    default: break;
  }
  if (is_mapped) return;
  // Where the device can decompress, the driver's answer stands: an arena's memory does not serve.
  if (attribute == is_hw_decompress_capable && !device.has(decompress_algorithms))
    return write_to<unsigned>(data, is_plain);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      if (current_device_if_any().value_or(buffer.device) == buffer.device)
        write_to<unsigned>(data, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
      return;
    case CU_POINTER_ATTRIBUTE_CONTEXT: return write_to<void*>(data, buffer.context);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return write_to<void*>(data, buffer.pool);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return write_to(data, buffer.range.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return write_to(data, buffer.range.size);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return write_to<unsigned>(data, buffer.synchronizes_copies);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return write_to<unsigned>(data, is_plain);
    default: return;
  }
}

/// Asks the driver about the address in one argument. One that is mapped only because it is beside
/// an allocation becomes null, which the driver does not know either.
CUresult ask_about(const Program& program, const DriverCall& call, std::size_t index,
                   const std::optional<Buffer>& buffer) {
  const bool is_unused = !buffer && program.objects.owns({call.get<CUdeviceptr>(index), 1});
  return is_unused ? call.forward_with(index, 0) : call.forward();
}

/// It is how a program prepares memory for a network card.
void set_synchronizes_copies(Program& program, Buffer buffer, bool synchronizes) {
  if (synchronizes) {
    program.objects.require_on_device(buffer.range);
    program.objects.share(buffer.range);
  }
  buffer.synchronizes_copies = synchronizes;
  program.objects.set_synchronizes_copies(buffer);
}

CUresult get_attribute(Program& program, const DriverCall& call) {
  const auto attribute = call.get<CUpointer_attribute>(1);
  const std::optional<Buffer> buffer = program.objects.find(call.get<CUdeviceptr>(2));
  if (buffer && buffer->kind == Buffer::Kind::plain &&
      attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS) {
    call.result<CUDA_POINTER_ATTRIBUTE_P2P_TOKENS>(0) = {};  // The kernel's interface ignores them.
    set_synchronizes_copies(program, *buffer, true);
    return CUDA_SUCCESS;
  }
  if (buffer && attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER && settings().overflow != 0)
    return call.forward_with(2, 0);  // Device memory has none, as a null pointer has none.
  const CUresult result = ask_about(program, call, 2, buffer);
  if (result == CUDA_SUCCESS && buffer)
    correct(program.device(buffer->device), *buffer, attribute, call.get<void*>(0));
  return result;
}

CUresult get_attributes(Program& program, const DriverCall& call) {
  const std::optional<Buffer> buffer = program.objects.find(call.get<CUdeviceptr>(3));
  const CUresult result = ask_about(program, call, 3, buffer);
  for (unsigned i = 0; result == CUDA_SUCCESS && i < call.get<unsigned>(0); ++i) {
    const CUpointer_attribute attribute = call.get<const CUpointer_attribute*>(1)[i];
    void* data = call.get<void**>(2)[i];
    if (buffer) {
      correct(program.device(buffer->device), *buffer, attribute, data);
    } else if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER &&
               program.objects.owns({call.get<CUdeviceptr>(3), 1})) {
      write_to(data, call.get<CUdeviceptr>(3));  // As for any address that it does not know.
    }
  }
  return result;
}

CUresult set_attribute(Program& program, const DriverCall& call) {
  const auto* value = call.get<const unsigned*>(0);
  const std::optional<Buffer> buffer = program.objects.find(call.get<CUdeviceptr>(2));
  if (!buffer || value == nullptr || call.get<int>(1) != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
    return ask_about(program, call, 2, std::nullopt);
  program.objects.captures.check_unsafe_call();
  set_synchronizes_copies(program, *buffer, *value != 0);
  // Libraries ignore the driver's refusal for a mapping, and register it all the same.
  return buffer->kind == Buffer::Kind::mapped ? call.forward() : CUDA_SUCCESS;
}

CUresult get_address_range(Program& program, const DriverCall& call) {
  const std::optional<Buffer> buffer = program.objects.find(call.get<CUdeviceptr>(2));
  const CUresult result = ask_about(program, call, 2, buffer);
  if (result != CUDA_SUCCESS || !buffer) return result;
  if (auto* start = call.get<CUdeviceptr*>(0)) *start = buffer->range.start;
  if (auto* size = call.get<std::size_t*>(1)) *size = buffer->range.size;
  return CUDA_SUCCESS;
}

/// The driver says that no device has access to an allocation, since that is not how it is given.
CUresult get_access(Program& program, const DriverCall& call) {
  const std::optional<Buffer> buffer = program.objects.find_allocation(call.get<CUdeviceptr>(2));
  const CUresult result = ask_about(program, call, 2, buffer);
  if (result == CUDA_SUCCESS && buffer) call.result<unsigned long long>(0) = 0;
  return result;
}

/// The driver answers these for a mapping of device memory too, but not for an allocation.
CUresult ask_about_host_memory(Program& program, const DriverCall& call) {
  return ask_about(program, call, 1, std::nullopt);
}

/// The driver would go by what is mapped, which in a sleep is nothing.
CUresult unregister_host_memory(Program& program, const DriverCall& call) {
  const auto address = call.get<CUdeviceptr>(0);
  const bool is_in_use = program.objects.find(address).has_value();
  if (!is_in_use && !program.objects.owns({address, 1})) return call.forward();
  program.objects.captures.check_unsafe_call();
  return is_in_use ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

}  // namespace

Handlers pointer_handlers() {
  return {{"cuPointerGetAttribute", get_attribute},
          {"cuPointerGetAttributes", get_attributes},
          {"cuPointerSetAttribute", set_attribute},
          {"cuMemGetAccess", get_access},
          {"cuMemHostGetDevicePointer_v2", ask_about_host_memory},
          {"cuMemHostGetFlags", ask_about_host_memory},
          {"cuMemHostUnregister", unregister_host_memory},
          {"cuMemGetAddressRange_v2", get_address_range}};
}

}  // namespace vmm::run
