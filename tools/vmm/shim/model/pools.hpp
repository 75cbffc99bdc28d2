#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "shim/model/buffer.hpp"
#include "shim/model/pool_heap.hpp"

namespace vmm::run {

/// The program's pools of device memory, and what it has allocated from them. Each is a real pool,
/// which checks and keeps the settings. The memory of an ordinary one comes from a `PoolHeap`, and
/// that of any other from the driver, for which `ask_driver` makes the program's call as it was
/// given. It is thread-safe.
class Pools {
 public:
  struct Options {
    bool is_ordinary = true;  ///< It cannot be exported, and has no special kind of memory.
    std::size_t max_size = 0;
  };

  explicit Pools(Chunks& chunks) noexcept : chunks_(chunks) {}

  /// It does nothing for one that it has.
  void add(CUmemoryPool handle, Device& device, Options options) {
    const std::lock_guard lock{mutex_};
    if (find_pool(handle) == nullptr) pools_.emplace_back(handle, device, options);
  }

  /// It lasts while any of its memory is in use.
  template <class Ask>
  void destroy(CUmemoryPool handle, Ask ask_driver) {
    const std::lock_guard lock{mutex_};
    check(ask_driver(), "cuMemPoolDestroy");
    Pool* pool = find_pool(handle);
    if (pool == nullptr) return;
    pool->is_destroyed = true;
    pool->threshold = 0;
    release_beyond_thresholds();
  }

  /// Null if it has no such pool.
  [[nodiscard]] Device* device_of(CUmemoryPool handle) {
    const std::lock_guard lock{mutex_};
    const Pool* pool = find_pool(handle);
    return pool != nullptr ? &pool->device : nullptr;
  }

  template <class Ask>
  CUdeviceptr allocate(CUmemoryPool handle, std::size_t size, IdentifiedStream stream,
                       Ask ask_driver) {
    const std::lock_guard lock{mutex_};
    Pool* pool = find_pool(handle);
    if (pool == nullptr) throw Failure{CUDA_ERROR_INVALID_VALUE, "the pool has been destroyed"};
    const CUdeviceptr address = pool->options.is_ordinary
                                    ? allocate_in_heap(*pool, size, stream)
                                    : allocate_in_driver(*pool, size, ask_driver);
    allocations_.insert_or_assign(address, Allocation{{address, size}, pool, new_id(), stream.id});
    pool->used += size;
    pool->most_used = std::max(pool->most_used, pool->used);
    return address;
  }

  /// Frees in the order of a stream, or else at once. False if it has no such allocation.
  template <class Ask>
  bool free(CUdeviceptr address, std::optional<IdentifiedStream> stream, Ask ask_driver) {
    const std::lock_guard lock{mutex_};
    const auto found = allocations_.find(address);
    if (found == allocations_.end()) return false;
    Pool& pool = *found->second.pool;
    const Range rounded{address, round_up(found->second.range.size, allocation_alignment)};
    if (!pool.heap) {
      check(ask_driver(), "cuMemFree");
    } else if (stream) {
      pool.heap->free(rounded, *stream);
    } else {
      pool.heap->free_at_once(rounded, found->second.stream_id);
    }
    pool.used -= found->second.range.size;
    allocations_.erase(found);
    if (pool.reserved_bytes() > pool.threshold) may_release_.store(true, std::memory_order_relaxed);
    if (!stream) release_beyond_thresholds();
    return true;
  }

  /// For the end of each wait for a stream, an event or a context.
  void note_synchronization() {
    if (!may_release_.load(std::memory_order_relaxed)) return;
    const std::lock_guard lock{mutex_};
    release_beyond_thresholds();
  }

  // These four come after the driver has accepted the same call.

  void trim(CUmemoryPool handle, std::size_t keep) {
    const std::lock_guard lock{mutex_};
    Pool* pool = find_pool(handle);
    if (pool == nullptr) return;
    if (pool->heap) pool->heap->trim(keep);
    if (!pool->options.is_ordinary) follow_driver(*pool);
  }

  void set_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, const void* value) {
    const std::lock_guard lock{mutex_};
    Pool* pool = find_pool(handle);
    if (pool == nullptr) return;
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      pool->threshold = *static_cast<const cuuint64_t*>(value);
      may_release_ = true;
    }
    if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
      pool->most_reserved = pool->reserved_bytes();
    if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) pool->most_used = pool->used;
  }

  /// Nothing if the driver's answer is right.
  [[nodiscard]] std::optional<cuuint64_t> statistic(CUmemoryPool handle,
                                                    CUmemPool_attribute attribute) {
    const std::lock_guard lock{mutex_};
    const Pool* pool = find_pool(handle);
    if (pool == nullptr || !pool->heap) return std::nullopt;
    switch (attribute) {
      case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return pool->reserved_bytes();
      case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return pool->most_reserved;
      case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return pool->used;
      case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return pool->most_used;
      default: return std::nullopt;
    }
  }

  void set_access(CUmemoryPool handle, std::span<const CUmemAccessDesc> changes) {
    const std::lock_guard lock{mutex_};
    Pool* pool = find_pool(handle);
    if (pool == nullptr) return;
    for (const CUmemAccessDesc& change : changes) {
      const int user = change.location.id;
      if (change.location.type != CU_MEM_LOCATION_TYPE_DEVICE || user == pool->device.ordinal())
        continue;
      const auto is_of_user = [&](const CUmemAccessDesc& old) { return old.location.id == user; };
      const bool had_access = std::erase_if(pool->rights, is_of_user) != 0;
      const bool gets_access = change.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
      if (gets_access) pool->rights.push_back(change);
      if (pool->heap && had_access != gets_access) pool->heap->set_rights(pool->rights, change);
    }
  }

  struct Given {
    bool is_any = false;
    bool may_be_more = false;  ///< There are frees that their streams have not reached.
  };

  /// Gives back all that the pools of a device do not use.
  Given give_back(const Device& device) {
    const std::lock_guard lock{mutex_};
    Given given;
    for (Pool& pool : pools_) {
      if (&pool.device != &device) continue;
      if (pool.heap) {
        given.is_any |= pool.heap->drop_idle_chunks();
        pool.heap->trim(0);
        given.may_be_more |= pool.heap->has_pending_frees();
      } else if (const std::size_t before = pool.in_driver.bytes(); before > pool.used) {
        const RelaxedCaptureScope relaxed;
        if (!pool.is_destroyed) REAL(cuMemPoolTrimTo)(pool.handle, 0);
        follow_driver(pool);
        given.is_any |= pool.in_driver.bytes() < before;
      }
    }
    return given;
  }

  /// For a sleep. The program sees no change.
  void drop_idle_chunks(const Device& device) {
    const std::lock_guard lock{mutex_};
    for (Pool& pool : pools_) {
      if (&pool.device == &device && pool.heap) pool.heap->drop_idle_chunks();
    }
  }

  void forget(CUcontext context) {
    const std::lock_guard lock{mutex_};
    for (Pool& pool : pools_) {
      if (pool.heap) pool.heap->forget(context);
    }
  }

  // These four are about the memory of heaps.

  /// Whether any of the addresses are a heap's, in use or not.
  [[nodiscard]] bool owns(Range range) const {
    const std::lock_guard lock{mutex_};
    return std::ranges::any_of(pools_, [&](const Pool& pool) {
      return pool.heap && pool.heap->addresses().overlaps(range);
    });
  }

  [[nodiscard]] std::optional<Buffer> find(CUdeviceptr address) const {
    const std::lock_guard lock{mutex_};
    const Allocation* found = find_around(allocations_, address);
    if (found == nullptr || !found->pool->heap) return std::nullopt;
    const auto [block, block_id] = found->pool->heap->unit_around(address);
    return Buffer{.kind = Buffer::Kind::pooled,
                  .range = found->range,
                  .id = found->id,
                  .device = found->pool->device.ordinal(),
                  .block = block,
                  .block_id = block_id,
                  .pool = found->pool->handle,
                  .synchronizes_copies = found->synchronizes_copies};
  }

  void set_synchronizes_copies(const Buffer& buffer) {
    const std::lock_guard lock{mutex_};
    if (Allocation* found = find_around(allocations_, buffer.range.start))
      found->synchronizes_copies = buffer.synchronizes_copies;
  }

  void share(Range range) {
    const std::lock_guard lock{mutex_};
    for (Pool& pool : pools_) {
      if (pool.heap) pool.heap->share(range);
    }
  }

 private:
  struct Pool {
    Pool(CUmemoryPool real, Device& owner, Options given)
        : handle(real), device(owner), options(given), in_driver(owner, 0) {
      options.is_ordinary = options.is_ordinary && device.page_size() != 0 &&
                            PoolHeap::unit % device.page_size() == 0;
      in_driver.mark_staying();
    }

    [[nodiscard]] std::size_t reserved_bytes() const noexcept {
      return heap ? heap->reserved_bytes() : in_driver.bytes();
    }

    CUmemoryPool handle;
    Device& device;
    Options options;
    std::optional<PoolHeap> heap;  ///< From the first allocation of an ordinary pool.
    Charge in_driver;              ///< What any other has reserved.
    std::vector<CUmemAccessDesc> rights{access_for(device.ordinal())};
    std::uint64_t threshold = 0;
    std::size_t used = 0;
    std::size_t most_used = 0;
    std::size_t most_reserved = 0;
    bool is_destroyed = false;  ///< The driver may have given its handle to another.
  };

  struct Allocation {
    Range range;
    Pool* pool;
    std::uint64_t id;
    std::uint64_t stream_id;
    bool synchronizes_copies = false;
  };

  Pool* find_pool(CUmemoryPool handle) {
    const auto found = std::ranges::find_if(
        pools_, [&](const Pool& pool) { return pool.handle == handle && !pool.is_destroyed; });
    return found != pools_.end() ? &*found : nullptr;
  }

  /// Twice the device leaves room for gaps.
  static std::size_t capacity_of(const Pool& pool) {
    const std::size_t most = 2 * pool.device.capacity();
    const std::size_t wanted = pool.options.max_size;
    return round_up(wanted != 0 ? std::min(wanted, most) : most, PoolHeap::unit);
  }

  CUdeviceptr allocate_in_heap(Pool& pool, std::size_t size, IdentifiedStream stream) {
    if (!pool.heap) pool.heap.emplace(chunks_, pool.device, capacity_of(pool), pool.rights);
    const std::size_t rounded = round_up(size, allocation_alignment);
    CUdeviceptr address = 0;
    try {
      address = pool.heap->allocate(rounded, stream);
    } catch (const Failure& failure) {
      int may_wait = 0;
      REAL(cuMemPoolGetAttribute)
      (pool.handle, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, &may_wait);
      const bool can_help = failure.code == CUDA_ERROR_OUT_OF_MEMORY && may_wait != 0 &&
                            rounded <= pool.heap->reserved_bytes();
      if (!can_help || !pool.heap->take_over_pending_frees(stream)) throw;
      address = pool.heap->allocate(rounded, stream);
    }
    pool.most_reserved = std::max(pool.most_reserved, pool.heap->reserved_bytes());
    return address;
  }

  template <class Ask>
  static CUdeviceptr allocate_in_driver(Pool& pool, std::size_t size, Ask ask_driver) {
    const AtEnd follow{[&] { follow_driver(pool); }};
    if (size > excess(pool.in_driver.bytes(), pool.used))
      pool.in_driver.resize(std::max(size, pool.used + size));
    CUdeviceptr address = 0;
    check(ask_driver(address), "cuMemAllocAsync", pool.device, size);
    return address;
  }

  /// Charges what the driver's pool has reserved.
  static void follow_driver(Pool& pool) {
    const RelaxedCaptureScope relaxed;
    cuuint64_t reserved = pool.used;
    if (!pool.is_destroyed)
      REAL(cuMemPoolGetAttribute)(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    pool.in_driver.follow(reserved);
  }

  void release_beyond_thresholds() {
    bool may_release_later = false;
    for (Pool& pool : pools_) {
      if (pool.reserved_bytes() <= pool.threshold) continue;
      if (pool.heap) pool.heap->trim(pool.threshold - pool.threshold % PoolHeap::unit);
      if (!pool.heap) follow_driver(pool);
      may_release_later |=
          pool.heap ? pool.heap->has_pending_frees() : pool.reserved_bytes() > pool.used;
    }
    may_release_ = may_release_later;
    pools_.remove_if([](const Pool& pool) {
      return pool.is_destroyed && pool.used == 0 && pool.reserved_bytes() == 0;
    });
  }

  Chunks& chunks_;
  mutable std::mutex mutex_;
  std::list<Pool> pools_;
  std::map<CUdeviceptr, Allocation> allocations_;
  std::atomic<bool> may_release_ = false;
};

}  // namespace vmm::run
