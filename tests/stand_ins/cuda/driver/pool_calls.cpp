// The stream-ordered allocator's calls, and which pools exist.

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/graph_memory.hpp"
#include "stand_ins/cuda/driver/ipc.hpp"
#include "stand_ins/cuda/driver/pool.hpp"

namespace vmm::cuda_stand_in {
namespace {

static_assert(sizeof(SharedAllocation) <= sizeof(CUmemPoolPtrExportData));

/// The pools of one location and type of allocation.
struct Place {
  CUmemoryPool built_in = nullptr;
  CUmemoryPool current = nullptr;
};

struct Pools {
  std::map<CUmemoryPool, std::shared_ptr<Pool>> by_handle;
  std::vector<std::shared_ptr<Pool>> destroyed;  ///< Those that still have allocations.
  std::map<std::tuple<CUmemAllocationType, CUmemLocationType, int>, Place> places;
};

Pools& pools() { return immortal<Pools>(); }

const std::shared_ptr<Pool>& pool_of(CUmemoryPool handle) {
  const auto found = pools().by_handle.find(handle);
  require(found != pools().by_handle.end());
  return found->second;
}

CUmemoryPool add_pool(const CUmemPoolProps& properties, Pool::Origin origin) {
  const auto pool = std::make_shared<Pool>(properties, origin);
  pools().by_handle[pool->handle()] = pool;
  return pool->handle();
}

Place& place_at(const CUmemLocation* location, CUmemAllocationType type) {
  require(location != nullptr);
  require(location->type != CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT, CUDA_ERROR_NOT_SUPPORTED);
  Place& place = pools().places[{type, location->type, device_of_pool(*location, type)}];
  if (place.built_in == nullptr) {
    CUmemPoolProps properties{};
    properties.allocType = type;
    properties.location = *location;
    place.current = place.built_in = add_pool(properties, Pool::Origin::built_in);
  }
  return place;
}

Place& place_on(int device) {
  const CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, device};
  return place_at(&location, CU_MEM_ALLOCATION_TYPE_PINNED);
}

void make_current_pool(Place& place, CUmemoryPool handle) {
  const Pool& pool = *pool_of(handle);
  require(pool.origin() != Pool::Origin::imported);
  require(&place_at(&pool.properties().location, pool.properties().allocType) == &place);
  place.current = handle;
}

void add_pooled(CUdeviceptr address, std::size_t size, const std::shared_ptr<Pool>& pool) {
  allocations()[address] = {
      .kind = Allocation::Kind::pooled, .size = size, .device = pool->device(), .pool = pool};
}

CUdeviceptr allocate_from(const std::shared_ptr<Pool>& pool, std::size_t size, Stream& stream) {
  require(pool->origin() != Pool::Origin::imported);
  if (size == 0) return 0;
  if (stream.capture) {
    require(pool->device() != on_host, CUDA_ERROR_NOT_SUPPORTED);
    require(pool->properties().handleTypes == CU_MEM_HANDLE_TYPE_NONE, CUDA_ERROR_NOT_SUPPORTED);
    return add_allocation_node(stream.capture->valid_graph(), pool->device(), size);
  }
  mark(stream);
  require_capture_mode_allows();
  const CUdeviceptr address = pool->allocate(size, stream);
  add_pooled(address, size, pool);
  return address;
}

/// Null for an attribute that is no switch.
bool* switch_of(Pool& pool, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
      return &pool.options.follows_event_dependencies;
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC: return &pool.options.reuses_finished_frees;
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: return &pool.options.adds_dependencies;
    default: return nullptr;
  }
}

std::size_t bytes_of(const Pool& pool, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: return pool.options.release_threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return pool.reserved.current;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return pool.reserved.high;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return pool.used.current;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return pool.used.high;
    default: refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

}  // namespace

void release_unused_memory() {
  finish_frees();
  for (const auto& [handle, pool] : pools().by_handle) {
    pool->synchronize(any_point);
    pool->trim_to(0);
  }
  for (const auto& pool : pools().destroyed) pool->synchronize(any_point);
}

void synchronize_pools(const Awaited& awaited) {
  finish_frees();
  for (const auto& [handle, pool] : pools().by_handle) pool->synchronize(awaited);
  for (const auto& pool : pools().destroyed) pool->synchronize(awaited);
  std::erase_if(pools().destroyed, [](const auto& pool) { return pool->is_idle(); });
}

extern "C" {

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t size, CUstream handle) {
  return serve([&] {
    Stream& stream = stream_of(handle);
    store(address, 0);
    *address = allocate_from(pool_of(place_on(stream.context->device).current), size, stream);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, std::size_t size, CUmemoryPool pool,
                                 CUstream handle) {
  return serve([&] {
    Stream& stream = stream_of(handle);
    store(address, 0);
    *address = allocate_from(pool_of(pool), size, stream);
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return serve([&] {
    require_capture_mode_allows();
    require(pool != nullptr && properties != nullptr);
    if (properties->handleTypes != CU_MEM_HANDLE_TYPE_NONE) {
      require(properties->location.type != CU_MEM_LOCATION_TYPE_HOST);
      require(properties->handleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
              properties->handleTypes == CU_MEM_HANDLE_TYPE_FABRIC);
    }
    *pool = add_pool(*properties, Pool::Origin::created);
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return serve([&] {
    require_capture_mode_allows();
    const std::shared_ptr<Pool> pool = pool_of(handle);
    require(pool->origin() != Pool::Origin::built_in);
    for (auto& [location, place] : pools().places) {
      if (place.current == handle) place.current = place.built_in;
    }
    pools().by_handle.erase(handle);
    pool->options.release_threshold = 0;
    pool->synchronize(any_point);
    if (!pool->is_idle()) pools().destroyed.push_back(pool);
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return serve([&] {
    require_device(device);
    store(pool, place_on(device).built_in);
  });
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  return serve([&] { store(pool, place_on(device).current); });
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  return serve([&] {
    require_capture_mode_allows();
    make_current_pool(place_on(device), pool);
  });
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool* pool, CUmemLocation* location,
                                CUmemAllocationType type) {
  return serve([&] { store(pool, place_at(location, type).built_in); });
}

CUresult cuMemGetMemPool(CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type) {
  return serve([&] { store(pool, place_at(location, type).current); });
}

CUresult cuMemSetMemPool(CUmemLocation* location, CUmemAllocationType type, CUmemoryPool pool) {
  return serve([&] {
    require_capture_mode_allows();
    make_current_pool(place_at(location, type), pool);
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return serve([&] {
    require_capture_mode_allows();
    Pool& pool = *pool_of(handle);
    require(pool.origin() != Pool::Origin::imported);
    if (const bool* is_on = switch_of(pool, attribute)) {
      return store(static_cast<int*>(value), *is_on ? 1 : 0);
    }
    store(static_cast<cuuint64_t*>(value), bytes_of(pool, attribute));
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return serve([&] {
    require_capture_mode_allows();
    Pool& pool = *pool_of(handle);
    require(value != nullptr);
    if (bool* is_on = switch_of(pool, attribute)) {
      *is_on = *static_cast<int*>(value) != 0;
    } else if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      pool.options.release_threshold = *static_cast<cuuint64_t*>(value);
    } else {
      const bool is_used = attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
      require(is_used || attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH);
      require(*static_cast<cuuint64_t*>(value) == 0);
      Statistic& statistic = is_used ? pool.used : pool.reserved;
      statistic.high = statistic.current;
    }
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, std::size_t keep) {
  return serve([&] {
    require_capture_mode_allows();
    pool_of(pool)->trim_to(keep);
  });
}

CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc* rights, std::size_t count) {
  return serve([&] {
    require_capture_mode_allows();
    Pool& pool = *pool_of(handle);
    require(rights != nullptr && count != 0);
    for (const CUmemAccessDesc& right : std::span{rights, count}) {
      const bool is_device = right.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
      require(is_device || pool.device() == on_host, CUDA_ERROR_NOT_SUPPORTED);
      const int device = device_at(right.location);
      const Access access = access_from(right.flags);
      require(access != Access::read, CUDA_ERROR_NOT_SUPPORTED);
      require(device == pool.device()
                  ? access == Access::read_write
                  : pool.device() == on_host || are_peers(device, pool.device()),
              CUDA_ERROR_INVALID_DEVICE);
      pool.set_access(device, access);
    }
  });
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool pool, CUmemLocation* location) {
  return serve([&] {
    require_capture_mode_allows();
    require(location != nullptr);
    store(flags,
          flags_from(pool_of(pool)->access_of(device_at(*location, CUDA_ERROR_INVALID_VALUE))));
  });
}

/// The descriptor is a file that holds the pool's properties.
CUresult cuMemPoolExportToShareableHandle(void* descriptor, CUmemoryPool pool,
                                          CUmemAllocationHandleType type,
                                          unsigned long long flags) {
  return serve([&] {
    const CUmemPoolProps& properties = pool_of(pool)->properties();
    require(descriptor != nullptr && flags == 0 && type != CU_MEM_HANDLE_TYPE_NONE);
    require(type == properties.handleTypes);
    require_descriptor_type(type);
    pool_of(pool)->is_exported = true;
    detail::FileDescriptor file{::memfd_create("pool", MFD_CLOEXEC), "memfd_create"};
    require(::write(file.get(), &properties, sizeof properties) == sizeof properties,
            CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(descriptor) = file.release();
  });
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool* pool, void* descriptor,
                                            CUmemAllocationHandleType type,
                                            unsigned long long flags) {
  return serve([&] {
    require(pool != nullptr && flags == 0);
    require_descriptor_type(type);
    CUmemPoolProps properties{};
    const auto fd = static_cast<int>(detail::address_of(descriptor));
    require(::pread(fd, &properties, sizeof properties, 0) == sizeof properties);
    properties.handleTypes = CU_MEM_HANDLE_TYPE_NONE;
    *pool = add_pool(properties, Pool::Origin::imported);
  });
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* data, CUdeviceptr address) {
  return serve([&] {
    require_capture_mode_allows();
    const auto* found = allocation_at(address);
    require(data != nullptr && found != nullptr && found->second.pool != nullptr);
    require(found->second.pool->is_exported);
    const SharedAllocation shared = share_allocation(address);
    *data = {};
    std::memcpy(data, &shared, sizeof shared);
  });
}

CUresult cuMemPoolImportPointer(CUdeviceptr* address, CUmemoryPool pool,
                                CUmemPoolPtrExportData* data) {
  return serve([&] {
    require(address != nullptr && data != nullptr);
    SharedAllocation shared;
    std::memcpy(static_cast<void*>(&shared), data, sizeof shared);
    require(pool_of(pool)->origin() == Pool::Origin::imported && shared.size != 0);
    *address = map_shared_allocation(shared);
    add_pooled(*address, shared.size, pool_of(pool));
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
