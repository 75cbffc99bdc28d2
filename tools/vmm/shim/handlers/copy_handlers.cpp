// Copies and fills. To the driver the shim's memory is only a mapping, and it does three more
// things for an allocation: it refuses to go beyond the end, it copies between devices that have no
// peer access, and it honours `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`.

#include <array>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>

#include "shim/handlers/handlers.hpp"

namespace vmm::run {
namespace {

/// In place of the index of an argument that a function does not have.
constexpr std::size_t no_argument = unlimited;

/// The source or the target of a copy. Its address is null for an array or for host memory.
struct Side {
  CUdeviceptr address = 0;
  std::optional<Buffer> buffer = {};
};

/// It stays at `unlimited`, which is beyond every allocation.
std::size_t multiply_add(std::size_t a, std::size_t b, std::size_t c) {
  std::size_t result = 0;
  const bool overflows =
      __builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result);
  return overflows ? unlimited : result;
}

CUstream stream_at(const DriverCall& call, std::size_t index) {
  if (index != no_argument) return call.stream(index);
  return call.is_per_thread ? CU_STREAM_PER_THREAD : nullptr;
}

/// Throws if the bytes start in the shim's memory, and are not all in one allocation.
Side checked_side(const Objects& objects, Range range) {
  if (range.start == 0 || range.size == 0) return {};
  const Side side{range.start, objects.find_allocation(range.start)};
  if (side.buffer ? !side.buffer->range.has(range) : objects.owns({range.start, 1}))
    throw Failure{CUDA_ERROR_INVALID_VALUE, "the bytes are not in one allocation"};
  return side;
}

/// The device and the context of plain or imported memory, whoever has made it.
std::optional<std::pair<int, CUcontext>> owner_of(const Side& side) {
  if (side.buffer) {
    if (side.buffer->kind == Buffer::Kind::pooled) return std::nullopt;
    return std::pair{side.buffer->device, side.buffer->context};
  }
  unsigned is_plain = 0;
  int device = 0;
  CUcontext context = nullptr;
  std::array attributes{CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_CONTEXT};
  std::array<void*, 3> answers{&is_plain, &device, &context};
  REAL(cuPointerGetAttributes)(3, attributes.data(), answers.data(), side.address);
  return is_plain != 0 ? std::optional{std::pair{device, context}} : std::nullopt;
}

/// The contexts of a copy that only the calls for peers can make.
struct Route {
  CUcontext to;
  CUcontext from;
};

std::optional<Route> find_route(const Objects& objects, const Side& to, const Side& from) {
  if (objects.device_count() == 1 || (!to.buffer && !from.buffer)) return std::nullopt;
  if (to.address == 0 || from.address == 0) return std::nullopt;
  const auto target = owner_of(to);
  const auto source = owner_of(from);
  if (!target || !source || target->first == source->first) return std::nullopt;
  const auto can_reach = [&](CUcontext owner) {
    CUcontext user = current_context();
    return owner == user || objects.contexts.users_of(owner).contains(user);
  };
  if (can_reach(target->second) && can_reach(source->second)) return std::nullopt;
  return Route{target->second, source->second};
}

/// A call without a stream may otherwise return before its work is done.
CUresult finish(CUresult result, const DriverCall& call, std::size_t stream_index, const Side& to,
                const Side& from = {}) {
  const auto asks = [](const Side& side) {
    return side.buffer && side.buffer->synchronizes_copies;
  };
  const bool waits =
      result == CUDA_SUCCESS && stream_index == no_argument && (asks(to) || asks(from));
  return waits ? REAL(cuStreamSynchronize)(stream_at(call, no_argument)) : result;
}

CUresult copy_by_route(Route route, const Side& to, const Side& from, std::size_t size,
                       CUstream stream) {
  return REAL(cuMemcpyPeerAsync)(to.address, route.to, from.address, route.from, size, stream);
}

/// The parameters are the indices of the arguments.
template <std::size_t To, std::size_t From, std::size_t Size, std::size_t Stream = no_argument>
CUresult copy_bytes(Program& program, const DriverCall& call) {
  const auto size = call.get<std::size_t>(Size);
  const auto side = [&](std::size_t index) {
    if (index == no_argument) return Side{};
    return checked_side(program.objects, {call.get<CUdeviceptr>(index), size});
  };
  const Side to = side(To);
  const Side from = side(From);
  const bool is_for_peers = To == 0 && From == 2;  // A context follows each address.
  const auto route = is_for_peers ? std::nullopt : find_route(program.objects, to, from);
  const CUresult result =
      route ? copy_by_route(*route, to, from, size, stream_at(call, Stream)) : call.forward();
  return finish(result, call, Stream, to, from);
}

/// The copies of a batch have no order, so one with a route can be made one by one.
template <std::size_t Stream>
CUresult copy_batch(Program& program, const DriverCall& call) {
  const auto* targets = call.get<const CUdeviceptr*>(0);
  const auto* sources = call.get<const CUdeviceptr*>(1);
  const auto* sizes = call.get<const std::size_t*>(2);
  const auto count = call.get<std::size_t>(3);
  if (targets == nullptr || sources == nullptr || sizes == nullptr) return call.forward();
  const auto route_of = [&](std::size_t i) {
    return find_route(program.objects, checked_side(program.objects, {targets[i], sizes[i]}),
                      checked_side(program.objects, {sources[i], sizes[i]}));
  };
  bool has_route = false;
  for (std::size_t i = 0; i < count; ++i) has_route |= route_of(i).has_value();
  if (!has_route) return call.forward();
  for (std::size_t i = 0; i < count; ++i) {
    const std::optional<Route> route = route_of(i);
    CUstream stream = call.stream(Stream);
    check(route ? copy_by_route(*route, {targets[i]}, {sources[i]}, sizes[i], stream)
                : REAL(cuMemcpyAsync)(targets[i], sources[i], sizes[i], stream),
          "cuMemcpyBatchAsync");
  }
  return CUDA_SUCCESS;
}

/// The three structs for copies of rows have the same names for what they have in common.
template <class Copy>
CUDA_MEMCPY3D_PEER widen(const Copy& copy) {
  CUDA_MEMCPY3D_PEER wide{};
  wide.srcXInBytes = copy.srcXInBytes;
  wide.srcY = copy.srcY;
  wide.srcMemoryType = copy.srcMemoryType;
  wide.srcDevice = copy.srcDevice;
  wide.srcPitch = copy.srcPitch;
  wide.dstXInBytes = copy.dstXInBytes;
  wide.dstY = copy.dstY;
  wide.dstMemoryType = copy.dstMemoryType;
  wide.dstDevice = copy.dstDevice;
  wide.dstPitch = copy.dstPitch;
  wide.WidthInBytes = copy.WidthInBytes;
  wide.Height = copy.Height;
  if constexpr (requires { copy.Depth; }) {
    wide.srcZ = copy.srcZ;
    wide.srcHeight = copy.srcHeight;
    wide.dstZ = copy.dstZ;
    wide.dstHeight = copy.dstHeight;
    wide.Depth = copy.Depth;
  } else {
    wide.srcHeight = copy.srcY + copy.Height;
    wide.dstHeight = copy.dstY + copy.Height;
    wide.Depth = 1;
  }
  return wide;
}

struct Layout {
  CUmemorytype type;
  CUdeviceptr address;
  std::size_t x, y, z, pitch, height;
};

Side checked_side(const Objects& objects, const CUDA_MEMCPY3D_PEER& copy, const Layout& layout) {
  const bool has_address =
      layout.type == CU_MEMORYTYPE_DEVICE || layout.type == CU_MEMORYTYPE_UNIFIED;
  if (!has_address || copy.WidthInBytes == 0 || copy.Height == 0 || copy.Depth == 0) return {};
  const std::size_t first_row = multiply_add(layout.z, layout.height, layout.y);
  const std::size_t start = multiply_add(first_row, layout.pitch, layout.x);
  const std::size_t later_rows = multiply_add(copy.Depth - 1, layout.height, copy.Height - 1);
  return checked_side(objects, {multiply_add(1, layout.address, start),
                                multiply_add(later_rows, layout.pitch, copy.WidthInBytes)});
}

template <class Copy, std::size_t Stream = no_argument>
CUresult copy_rows(Program& program, const DriverCall& call) {
  if (call.get<const Copy*>(0) == nullptr) return call.forward();
  CUDA_MEMCPY3D_PEER c = widen(*call.get<const Copy*>(0));
  const Side to = checked_side(
      program.objects, c,
      {c.dstMemoryType, c.dstDevice, c.dstXInBytes, c.dstY, c.dstZ, c.dstPitch, c.dstHeight});
  const Side from = checked_side(
      program.objects, c,
      {c.srcMemoryType, c.srcDevice, c.srcXInBytes, c.srcY, c.srcZ, c.srcPitch, c.srcHeight});
  const bool is_for_peers = std::is_same_v<Copy, CUDA_MEMCPY3D_PEER>;
  const auto route = is_for_peers ? std::nullopt : find_route(program.objects, to, from);
  if (!route) return finish(call.forward(), call, Stream, to, from);
  c.dstContext = route->to;
  c.srcContext = route->from;
  c.dstMemoryType = c.srcMemoryType = CU_MEMORYTYPE_DEVICE;
  return finish(REAL(cuMemcpy3DPeerAsync)(&c, stream_at(call, Stream)), call, Stream, to, from);
}

/// The driver does not check the size of a fill that it captures.
CUresult fill(const Objects& objects, const DriverCall& call, std::size_t size,
              std::size_t stream_index) {
  if (objects.captures.involve(stream_at(call, stream_index))) return call.forward();
  const Side to = checked_side(objects, {call.get<CUdeviceptr>(0), size});
  return finish(call.forward(), call, stream_index, to);
}

template <std::size_t ElementSize, std::size_t Stream = no_argument>
CUresult fill_elements(Program& program, const DriverCall& call) {
  return fill(program.objects, call, multiply_add(call.get<std::size_t>(2), ElementSize, 0),
              Stream);
}

template <std::size_t ElementSize, std::size_t Stream = no_argument>
CUresult fill_rows(Program& program, const DriverCall& call) {
  const std::size_t width = multiply_add(call.get<std::size_t>(3), ElementSize, 0);
  const auto height = call.get<std::size_t>(4);
  if (width == 0 || height == 0) return call.forward();
  return fill(program.objects, call, multiply_add(height - 1, call.get<std::size_t>(1), width),
              Stream);
}

}  // namespace

Handlers copy_handlers() {
  return {{"cuMemcpy", copy_bytes<0, 1, 2>},
          {"cuMemcpyAsync", copy_bytes<0, 1, 2, 3>},
          {"cuMemcpyWithAttributesAsync", copy_bytes<0, 1, 2, 4>},
          {"cuMemcpyDtoD_v2", copy_bytes<0, 1, 2>},
          {"cuMemcpyDtoDAsync_v2", copy_bytes<0, 1, 2, 3>},
          {"cuMemcpyHtoD_v2", copy_bytes<0, no_argument, 2>},
          {"cuMemcpyHtoDAsync_v2", copy_bytes<0, no_argument, 2, 3>},
          {"cuMemcpyDtoH_v2", copy_bytes<no_argument, 1, 2>},
          {"cuMemcpyDtoHAsync_v2", copy_bytes<no_argument, 1, 2, 3>},
          {"cuMemcpyAtoD_v2", copy_bytes<0, no_argument, 3>},
          {"cuMemcpyDtoA_v2", copy_bytes<no_argument, 2, 3>},
          {"cuMemcpyPeer", copy_bytes<0, 2, 4>},
          {"cuMemcpyPeerAsync", copy_bytes<0, 2, 4, 5>},
          {"cuMemcpyBatchAsync", copy_batch<8>},
          {"cuMemcpyBatchAsync_v2", copy_batch<7>},
          {"cuMemcpy2D_v2", copy_rows<CUDA_MEMCPY2D>},
          {"cuMemcpy2DUnaligned_v2", copy_rows<CUDA_MEMCPY2D>},
          {"cuMemcpy2DAsync_v2", copy_rows<CUDA_MEMCPY2D, 1>},
          {"cuMemcpy3D_v2", copy_rows<CUDA_MEMCPY3D>},
          {"cuMemcpy3DAsync_v2", copy_rows<CUDA_MEMCPY3D, 1>},
          {"cuMemcpy3DPeer", copy_rows<CUDA_MEMCPY3D_PEER>},
          {"cuMemcpy3DPeerAsync", copy_rows<CUDA_MEMCPY3D_PEER, 1>},
          {"cuMemsetD8_v2", fill_elements<1>},
          {"cuMemsetD16_v2", fill_elements<2>},
          {"cuMemsetD32_v2", fill_elements<4>},
          {"cuMemsetD8Async", fill_elements<1, 3>},
          {"cuMemsetD16Async", fill_elements<2, 3>},
          {"cuMemsetD32Async", fill_elements<4, 3>},
          {"cuMemsetD2D8_v2", fill_rows<1>},
          {"cuMemsetD2D16_v2", fill_rows<2>},
          {"cuMemsetD2D32_v2", fill_rows<4>},
          {"cuMemsetD2D8Async", fill_rows<1, 5>},
          {"cuMemsetD2D16Async", fill_rows<2, 5>},
          {"cuMemsetD2D32Async", fill_rows<4, 5>}};
}

}  // namespace vmm::run
