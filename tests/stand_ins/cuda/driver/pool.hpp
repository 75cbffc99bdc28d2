#pragma once

// All of this needs the driver's lock.

#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <set>

#include "stand_ins/cuda/driver/address_space.hpp"
#include "stand_ins/cuda/driver/free_ranges.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {

/// Pools and graphs take device memory in pieces of this size.
inline constexpr std::size_t pool_chunk_size = 32_MiB;

struct Statistic {
  std::size_t current = 0;
  std::size_t high = 0;

  void set(std::size_t bytes) {
    current = bytes;
    high = std::max(high, bytes);
  }
};

/// Whether a synchronisation has waited for a point.
using Awaited = std::function<bool(const Point&)>;

inline bool any_point(const Point& /*point*/) { return true; }

/// A pool of the stream-ordered allocator: a range of addresses in which chunks are mapped as
/// allocations need them.
class Pool {
 public:
  struct Options {
    std::size_t release_threshold = 0;
    bool follows_event_dependencies = true;
    bool reuses_finished_frees = true;
    bool adds_dependencies = true;
  };

  /// An imported pool makes no allocations. It holds those of another process.
  enum class Origin { built_in, created, imported };

  Pool(const CUmemPoolProps& properties, Origin origin);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  CUdeviceptr allocate(std::size_t size, Stream& stream);

  /// Work before `done` may still use the memory. It has no queue for `cuMemFree`.
  void free(CUdeviceptr address, std::size_t size, const Point& done);

  /// Gives back unused chunks for as long as at least `keep` bytes remain.
  void trim_to(std::size_t keep);

  /// What a synchronisation does: it notices the finished frees that it has waited for, and applies
  /// the release threshold.
  void synchronize(const Awaited& awaited);

  void set_access(int device, Access access);
  [[nodiscard]] Access access_of(int device) const;

  [[nodiscard]] CUmemoryPool handle() { return reinterpret_cast<CUmemoryPool>(this); }
  [[nodiscard]] const CUmemPoolProps& properties() const { return properties_; }
  [[nodiscard]] Origin origin() const { return origin_; }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool is_idle() const { return allocation_count_ == 0 && pending_.empty(); }

  Options options;
  bool is_exported = false;
  Statistic reserved;
  Statistic used;

 private:
  struct PendingFree {
    std::size_t size = 0;
    Point done;
  };

  [[nodiscard]] bool may_reuse(const PendingFree& pending, const Stream& stream) const;
  [[nodiscard]] std::size_t missing_bytes(CUdeviceptr address, std::size_t size) const;
  [[nodiscard]] CUdeviceptr best_fit(const FreeRanges& ranges, std::size_t size) const;
  [[nodiscard]] bool has_room_for(CUdeviceptr address, std::size_t size) const;
  [[nodiscard]] CUdeviceptr chunk_at(CUdeviceptr address) const;
  [[nodiscard]] CUdeviceptr find_place(std::size_t size, const Stream& stream) const;
  void release_above_threshold();
  void map_chunks(CUdeviceptr address, std::size_t size);
  void take_over_pending_frees(CUdeviceptr address, std::size_t size, Stream& stream);

  CUmemPoolProps properties_;
  Origin origin_;
  int device_;
  std::size_t extent_;
  std::size_t allocation_count_ = 0;
  CUdeviceptr begin_ = 0;  ///< Reserved at the first allocation.
  detail::HostMemory::Handle pages_;
  std::set<CUdeviceptr> chunks_;
  FreeRanges free_;
  std::map<CUdeviceptr, PendingFree> pending_;  ///< The parts of `free_` not seen to be finished.
  std::map<int, Access> access_;
};

/// Lets every pool, destroyed ones too, act on a synchronisation.
void synchronize_pools(const Awaited& awaited);

/// Before an allocation fails, the driver gives back what pools do not use, whatever their
/// threshold.
void release_unused_memory();

/// A pool of managed memory need not name a location.
int device_of_pool(CUmemLocation location, CUmemAllocationType type);

}  // namespace vmm::cuda_stand_in
