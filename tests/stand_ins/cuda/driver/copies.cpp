// Copies and fills. Each is refused at once if its memory is not accessible, and checks that again
// when it runs, which for a graph is at every launch.

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/multicast.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

constexpr std::size_t largest_staged_copy = 64_KiB;

struct Rows {
  CUdeviceptr address = 0;
  std::size_t pitch = 0;
  std::size_t rows_in_slice = 0;

  [[nodiscard]] CUdeviceptr at(std::size_t row, std::size_t slice) const {
    return address + (slice * rows_in_slice + row) * pitch;
  }
};

struct Shape {
  std::size_t width = 0;  ///< In bytes.
  std::size_t height = 1;
  std::size_t depth = 1;

  [[nodiscard]] bool is_empty() const { return width == 0 || height == 0 || depth == 0; }
  [[nodiscard]] bool is_one_row() const { return height == 1 && depth == 1; }

  [[nodiscard]] AddressSpace::Use use_of(Rows rows, Access access) const {
    return {rows.address, rows.at(height - 1, depth - 1) + width - rows.address, access};
  }
};

struct Copy {
  /// Only the calls for peers take any memory from one device to another.
  enum class Route { direct, between_contexts };

  Rows to;
  Rows from;
  Shape shape;
  Route route = Route::direct;
};

struct Fill {
  Rows to;
  unsigned value = 0;
  std::size_t element_size = 1;
  Shape shape;
};

/// A call without a stream waits for its work, unless that stays on the devices.
enum class Timing { asynchronous, synchronous };

bool is_pageable(CUdeviceptr address) {
  return !address_space().contains(address) && allocation_at(address) == nullptr;
}

/// `on_host` for all that is no device's memory.
int device_holding(CUdeviceptr address) {
  const auto* mapping = address_space().mapping_at(address);
  return mapping != nullptr ? mapping->second.memory->device() : on_host;
}

/// A range cannot leave its allocation, though it can run over several of the program's mappings.
void require_accessible(const AddressSpace::Use& use) {
  require_no_fault();
  if (const auto* found = allocation_at(use.address)) {
    require(use.size <= found->first + found->second.size - use.address);
  } else if (address_space().contains(use.address)) {
    address_space().require_no_driver_range(use.address, use.size);
  }
  try {
    address_space().access({use});
  } catch (const Error&) {
    refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

/// That of `cuMemAlloc` and its kin, which the driver can copy through the host.
bool is_plain(CUdeviceptr address) {
  const auto* found = allocation_at(address);
  return found != nullptr && found->second.context != nullptr;
}

bool can_reach(int device, CUdeviceptr address) {
  if (is_plain(address) && are_peers(device, device_holding(address))) return true;
  return address_space().mapping_at(address)->second.access_of(device) != Access::none;
}

void require_route(const Copy& copy) {
  const int target = device_holding(copy.to.address);
  const int source = device_holding(copy.from.address);
  if (copy.route == Copy::Route::between_contexts) return;
  if (target == source || target == on_host || source == on_host) return;
  require((is_plain(copy.to.address) && is_plain(copy.from.address)) ||
          can_reach(target, copy.from.address) || can_reach(source, copy.to.address));
}

Work work_for(const Copy& copy) {
  const AddressSpace::Use target = copy.shape.use_of(copy.to, Access::read_write);
  const AddressSpace::Use source = copy.shape.use_of(copy.from, Access::read);
  require(copy.shape.is_one_row() || copy.shape.width <= std::min(copy.to.pitch, copy.from.pitch));
  require_accessible(target);
  require_accessible(source);
  require_route(copy);
  return with_multicast_writes({target.address, target.size}, [=] {
    address_space().access({target, source}, [&] {
      for (std::size_t slice = 0; slice < copy.shape.depth; ++slice) {
        for (std::size_t row = 0; row < copy.shape.height; ++row) {
          std::memmove(pointer_to(copy.to.at(row, slice)), pointer_to(copy.from.at(row, slice)),
                       copy.shape.width);
        }
      }
    });
  });
}

void fill_row(std::byte* row, const Fill& fill) {
  if (fill.element_size == 1) {
    std::memset(row, static_cast<unsigned char>(fill.value), fill.shape.width);
    return;
  }
  std::memcpy(row, &fill.value, fill.element_size);
  for (std::size_t done = fill.element_size; done < fill.shape.width; done *= 2) {
    std::memcpy(row + done, row, std::min(done, fill.shape.width - done));
  }
}

void require_valid(const Fill& fill) {
  require(fill.element_size == 1 || fill.element_size == 2 || fill.element_size == 4);
  require(fill.to.address % fill.element_size == 0 && !is_pageable(fill.to.address));
  require(fill.shape.height == 1 || fill.shape.width <= fill.to.pitch);
  require_accessible(fill.shape.use_of(fill.to, Access::read_write));
}

Work work_for(const Fill& fill) {
  const AddressSpace::Use target = fill.shape.use_of(fill.to, Access::read_write);
  return with_multicast_writes({target.address, target.size}, [=] {
    address_space().access({target}, [&] {
      for (std::size_t row = 0; row < fill.shape.height; ++row) {
        fill_row(pointer_to(fill.to.at(row, 0)), fill);
      }
    });
  });
}

/// The caller may use pageable memory again as soon as the call returns.
Work staged_work_for(const Copy& copy) {
  const AddressSpace::Use target = copy.shape.use_of(copy.to, Access::read_write);
  const std::byte* source = pointer_to(copy.from.address);
  return with_multicast_writes(
      {target.address, target.size}, [=, staged = std::vector(source, source + target.size)] {
        address_space().access(
            {target}, [&] { std::memcpy(pointer_to(target.address), staged.data(), target.size); });
      });
}

void queue_copy(const Copy& copy, CUstream handle, Timing timing, DriverLock& lock) {
  Stream& stream = stream_of(handle);
  if (copy.shape.is_empty()) return;
  Work work = work_for(copy);
  const bool to_pageable = is_pageable(copy.to.address);
  const bool from_pageable = is_pageable(copy.from.address);
  if (timing == Timing::asynchronous && from_pageable && !to_pageable && !stream.capture &&
      copy.shape.is_one_row() && copy.shape.width <= largest_staged_copy) {
    return submit(stream, staged_work_for(copy));
  }
  const bool stays_on_devices =
      device_holding(copy.to.address) != on_host && device_holding(copy.from.address) != on_host;
  if (timing == Timing::synchronous && stream.capture) stream.capture->invalidate();
  submit(stream, std::move(work));
  describe_last_node(stream, CU_GRAPH_NODE_TYPE_MEMCPY, {copy.to.address, copy.from.address});
  const bool waits =
      timing == Timing::synchronous ? !stays_on_devices : from_pageable || to_pageable;
  if (waits && !stream.capture) wait_for({stream.end()}, lock);
}

/// Which sides of a copy the call's name says are the device's.
enum class Sides { any, to_device, from_device, both };

CUresult copy_bytes(CUdeviceptr to, CUdeviceptr from, std::size_t size, Sides sides,
                    CUstream stream, Timing timing) {
  return serve([&](DriverLock& lock) {
    stream_of(stream);
    if (size != 0 && (sides == Sides::to_device || sides == Sides::both)) require(!is_pageable(to));
    if (size != 0 && (sides == Sides::from_device || sides == Sides::both)) {
      require(!is_pageable(from));
    }
    queue_copy({{to}, {from}, {size}}, stream, timing, lock);
  });
}

CUresult copy_between(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                      std::size_t size, CUstream stream, Timing timing) {
  return serve([&](DriverLock& lock) {
    context_or_current(target);
    context_or_current(source);
    require(size == 0 || (!is_pageable(to) && !is_pageable(from)));
    queue_copy({{to}, {from}, {size}, Copy::Route::between_contexts}, stream, timing, lock);
  });
}

Rows rows_from(CUmemorytype type, const void* host, CUdeviceptr device, std::size_t x,
               std::size_t y, std::size_t pitch) {
  require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE ||
          type == CU_MEMORYTYPE_UNIFIED);
  return {(type == CU_MEMORYTYPE_HOST ? detail::address_of(host) : device) + y * pitch + x, pitch};
}

/// For `CUDA_MEMCPY2D`, and the first slice of its kin.
template <class Parameters>
Copy copy_from(const Parameters* p) {
  require(p != nullptr);
  return {
      rows_from(p->dstMemoryType, p->dstHost, p->dstDevice, p->dstXInBytes, p->dstY, p->dstPitch),
      rows_from(p->srcMemoryType, p->srcHost, p->srcDevice, p->srcXInBytes, p->srcY, p->srcPitch),
      {p->WidthInBytes, p->Height}};
}

template <class Parameters>
Copy copy_of_slices_from(const Parameters* p) {
  Copy copy = copy_from(p);
  copy.to.rows_in_slice = p->dstHeight;
  copy.from.rows_in_slice = p->srcHeight;
  copy.to.address = copy.to.at(0, p->dstZ);
  copy.from.address = copy.from.at(0, p->srcZ);
  copy.shape.depth = p->Depth;
  return copy;
}

CUresult copy_slices_between(const CUDA_MEMCPY3D_PEER* parameters, CUstream stream, Timing timing) {
  return serve([&](DriverLock& lock) {
    Copy copy = copy_of_slices_from(parameters);
    context_of(parameters->dstContext);
    context_of(parameters->srcContext);
    copy.route = Copy::Route::between_contexts;
    queue_copy(copy, stream, timing, lock);
  });
}

template <class Element>
CUresult fill_rows(Rows to, Element value, std::size_t count, std::size_t height, CUstream handle) {
  return serve([&] {
    Stream& stream = stream_of(handle);
    require(count <= SIZE_MAX / sizeof value);
    const Fill fill{to, value, sizeof value, {count * sizeof value, height}};
    if (fill.shape.is_empty()) return;
    // A capture takes any fill. It is checked when its graph is instantiated.
    if (!stream.capture) require_valid(fill);
    submit(stream, work_for(fill));
    if (stream.capture) stream.capture->graph->nodes.back().check = [=] { require_valid(fill); };
    describe_last_node(stream, CU_GRAPH_NODE_TYPE_MEMSET, {to.address});
  });
}

}  // namespace

extern "C" {

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return copy_bytes(to, from, size, Sides::any, nullptr, Timing::synchronous);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return copy_bytes(to, from, size, Sides::any, stream, Timing::asynchronous);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t size) {
  return copy_bytes(to, detail::address_of(from), size, Sides::to_device, nullptr,
                    Timing::synchronous);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  return copy_bytes(to, detail::address_of(from), size, Sides::to_device, stream,
                    Timing::asynchronous);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t size) {
  return copy_bytes(detail::address_of(to), from, size, Sides::from_device, nullptr,
                    Timing::synchronous);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return copy_bytes(detail::address_of(to), from, size, Sides::from_device, stream,
                    Timing::asynchronous);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return copy_bytes(to, from, size, Sides::both, nullptr, Timing::synchronous);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return copy_bytes(to, from, size, Sides::both, stream, Timing::asynchronous);
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                      std::size_t size) {
  return copy_between(to, target, from, source, size, nullptr, Timing::synchronous);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                           std::size_t size, CUstream stream) {
  return copy_between(to, target, from, source, size, stream, Timing::asynchronous);
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D* copy) {
  return serve(
      [&](DriverLock& lock) { queue_copy(copy_from(copy), nullptr, Timing::synchronous, lock); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return serve(
      [&](DriverLock& lock) { queue_copy(copy_from(copy), stream, Timing::asynchronous, lock); });
}

CUresult cuMemcpy3D(const CUDA_MEMCPY3D* copy) {
  return serve([&](DriverLock& lock) {
    queue_copy(copy_of_slices_from(copy), nullptr, Timing::synchronous, lock);
  });
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* copy, CUstream stream) {
  return serve([&](DriverLock& lock) {
    queue_copy(copy_of_slices_from(copy), stream, Timing::asynchronous, lock);
  });
}

CUresult cuMemcpy3DPeer(const CUDA_MEMCPY3D_PEER* copy) {
  return copy_slices_between(copy, nullptr, Timing::synchronous);
}

CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER* copy, CUstream stream) {
  return copy_slices_between(copy, stream, Timing::asynchronous);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, std::size_t count) {
  return fill_rows({to}, value, count, 1, nullptr);
}

CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, std::size_t count) {
  return fill_rows({to}, value, count, 1, nullptr);
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, std::size_t count) {
  return fill_rows({to}, value, count, 1, nullptr);
}

CUresult cuMemsetD2D8(CUdeviceptr to, std::size_t pitch, unsigned char value, std::size_t count,
                      std::size_t height) {
  return fill_rows({to, pitch}, value, count, height, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t count, CUstream stream) {
  return fill_rows({to}, value, count, 1, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, std::size_t count,
                          CUstream stream) {
  return fill_rows({to}, value, count, 1, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, std::size_t count, CUstream stream) {
  return fill_rows({to}, value, count, 1, stream);
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, std::size_t pitch, unsigned char value,
                           std::size_t count, std::size_t height, CUstream stream) {
  return fill_rows({to, pitch}, value, count, height, stream);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                              std::size_t /*count*/, const CUDA_MEMCPY3D* parameters,
                              CUcontext /*context*/) {
  return serve([&] {
    const Copy copy = copy_of_slices_from(parameters);
    require(node != nullptr && !copy.shape.is_empty());
    *node = &graph_of(graph)->add(CU_GRAPH_NODE_TYPE_MEMCPY, work_for(copy));
    (*node)->addresses = {copy.to.address, copy.from.address};
  });
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                              std::size_t /*count*/, const CUDA_MEMSET_NODE_PARAMS* p,
                              CUcontext /*context*/) {
  return serve([&] {
    require(node != nullptr && p != nullptr && p->width != 0 && p->height != 0);
    const Fill fill{
        {p->dst, p->pitch}, p->value, p->elementSize, {p->width * p->elementSize, p->height}};
    require_valid(fill);
    *node = &graph_of(graph)->add(CU_GRAPH_NODE_TYPE_MEMSET, work_for(fill));
    (*node)->check = [=] { require_valid(fill); };
    (*node)->addresses = {p->dst};
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
