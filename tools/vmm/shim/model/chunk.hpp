#pragma once

// The physical memory of `cuMemCreate` and of pools, which belongs to no context. It lies in an
// arena, and is mapped a second time where the program sees it. So it can leave the arena, when
// that ends with the primary context, and the program's addresses are not touched.

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "shim/model/charge.hpp"
#include "shim/model/fence.hpp"
#include "shim/model/movable_chunks.hpp"
#include "shim/model/ranges.hpp"
#include "shim/overflow/host_room.hpp"
#include "shim/overflow/placement.hpp"

namespace vmm::run {

using Handle = CUmemGenericAllocationHandle;

inline CUmemAccessDesc access_for(int device,
                                  CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  CUmemAccessDesc right{};
  right.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  right.location.id = device;
  right.flags = flags;
  return right;
}

/// The addresses of chunks in their arenas, where the program must find nothing. It has a mutex of
/// its own, so that a copy does not wait while a chunk is made.
class FirstMappings {
 public:
  void add(Range range) {
    const std::lock_guard lock{mutex_};
    ranges_.add(range);
  }

  void remove(Range range) {
    const std::lock_guard lock{mutex_};
    ranges_.remove(range);
  }

  [[nodiscard]] bool overlaps(Range range) const {
    const std::lock_guard lock{mutex_};
    return ranges_.overlaps(range);
  }

 private:
  mutable std::mutex mutex_;
  RangeSet ranges_;
};

class Chunk;

/// All of a process's. The mutex guards each of them too.
struct Chunks {
  mutable std::recursive_mutex mutex;
  std::set<Chunk*> all;
  FirstMappings in_arenas;
  MovableChunks movable;
};

/// One physical allocation of the driver, with its mappings. No call waits for the device, as none
/// of the driver's does. It is thread-safe.
class Chunk {
 public:
  enum class Sleep { goes, stays };

  /// One that `goes` stays all the same while the device has no arena. `allocation_size` is of the
  /// program's allocation that it is made for.
  Chunk(Chunks& chunks, Device& device, std::size_t size, const CUmemAllocationProp& properties,
        Sleep sleep, std::size_t allocation_size)
      : chunks_(chunks),
        size_(size),
        allocation_size_(allocation_size),
        charge_(device, size, sleep == Sleep::goes ? bytes_to_offload(device, size, size) : 0),
        sleep_(sleep),
        tag_(properties.allocFlags.gpuDirectRDMACapable != 0 ? pausable_tag : no_rdma_tag) {
    const std::lock_guard lock{chunks_.mutex};
    if (sleep == Sleep::goes && device.open_arena() != nullptr) {
      in_arena_ = allocate_in_arena();
      make_movable();
      device.publish();
    } else {
      check(REAL(cuMemCreate)(&handle_, size, &properties, 0), "cuMemCreate", device, size);
      charge_.mark_staying();
    }
    chunks_.all.insert(this);
  }
  Chunk(const Chunk&) = delete;
  Chunk& operator=(const Chunk&) = delete;
  ~Chunk() {
    const std::lock_guard lock{chunks_.mutex};
    chunks_.all.erase(this);
    movable_.reset();
    for (const auto& [address, view] : views_) {
      if (view.is_in_place) REAL(cuMemUnmap)(address, view.size);
    }
    if (!in_arena_) REAL(cuMemRelease)(handle_);
    in_arena_.reset();
    device().publish_quietly();
  }

  [[nodiscard]] Device& device() const noexcept { return charge_.device(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  [[nodiscard]] bool is_mapped_in(Range range) const {
    return std::ranges::any_of(views_, [&](const auto& entry) {
      return range.overlaps({entry.first, entry.second.size});
    });
  }

  /// Empty unless it is in an arena.
  [[nodiscard]] Range range_in_arena() const noexcept {
    return in_arena_ ? in_arena_.get_deleter().range : Range{};
  }

  /// As `cuMemMap`.
  void map(Range range, std::size_t offset = 0) {
    const std::lock_guard lock{chunks_.mutex};
    View view{range.size, offset};
    put_in_place(range.start, view);
    views_[range.start] = view;
  }

  /// After the driver has unmapped it.
  void forget_mapping(CUdeviceptr address) {
    const std::lock_guard lock{chunks_.mutex};
    views_.erase(address);
  }

  /// Keeps it resident from now on, for somebody else to use. Returns the driver's handle, which
  /// lasts as long as the chunk.
  Handle share() {
    const std::lock_guard lock{chunks_.mutex};
    leave_arena();
    sleep_ = Sleep::stays;
    return handle_;
  }

  /// The program must be awake.
  void leave_arena() {
    if (!in_arena_) return;
    handle_ = retain_in_arena();
    movable_.reset();
    in_arena_.reset();
    charge_.mark_staying();
    device().publish();
  }

  /// For a sleep or a move, once the device is idle. Memory goes only when its last mapping has
  /// gone.
  void take_mappings_away(int device_count) {
    if (!in_arena_ && sleep_ == Sleep::goes) try_to_enter_arena();
    if (!in_arena_) return;
    for (auto& [address, view] : views_) {
      if (!view.is_in_place) continue;
      view.rights = rights_at(address, device_count);
      check(REAL(cuMemUnmap)(address, view.size), "cuMemUnmap");
      view.is_in_place = false;
    }
  }

  void put_mappings_back() {
    for (auto& [address, view] : views_) {
      if (!view.is_in_place) put_in_place(address, view);
    }
  }

 private:
  struct View {
    std::size_t size;
    std::size_t offset;
    bool is_in_place = false;
    std::vector<CUmemAccessDesc> rights = {};  ///< As they were when it was taken away.
  };

  struct Free {
    Chunks* chunks;
    Range range;

    // With nothing committed, the destruction does not wait for the device.
    void operator()(vmm_growable* buffer) const {
      chunks->in_arenas.remove(range);
      LIBVMM(vmm_growable_decommit)(buffer, 0, range.size, VMM_WAIT_NONE);
      LIBVMM(vmm_growable_destroy)(buffer);
    }
  };
  using InArena = std::unique_ptr<vmm_growable, Free>;

  /// A growable buffer of one page, so that the driver has one handle for it, whatever its size.
  [[nodiscard]] InArena allocate_in_arena() const {
    vmm_growable* made = nullptr;
    check(LIBVMM(vmm_growable_create)(device().arena(), size(), size(), tag_, &made));
    vmm_growable_info info{};
    info.struct_size = sizeof info;
    LIBVMM(vmm_growable_describe)(made, &info);
    const Range range{address_of(info.data), size()};
    InArena buffer{made, Free{&chunks_, range}};
    chunks_.in_arenas.add(range);
    if (charge_.offloaded_bytes() == 0) {
      check(LIBVMM(vmm_growable_commit)(made, 0, size()), device().ordinal(), size());
    } else {
      const auto commit = [&] { return LIBVMM(vmm_growable_commit_offloaded)(made, 0, size()); };
      check_offloading(with_host_room(device(), commit), device(), 0);
    }
    return buffer;
  }

  void make_movable() {
    movable_ = chunks_.movable.add({.range = range_in_arena(),
                                    .chunk_size = size(),
                                    .allocation_size = allocation_size_,
                                    .charge = &charge_,
                                    .mapper = this});
  }

  static void* data_of(const InArena& buffer) {
    return pointer_to(buffer.get_deleter().range.start);
  }

  [[nodiscard]] Handle retain_in_arena() const {
    Handle handle = 0;
    check(REAL(cuMemRetainAllocationHandle)(&handle, data_of(in_arena_)),
          "cuMemRetainAllocationHandle");
    return handle;
  }

  /// It needs room for a copy. Without that it stays where it is, until a later sleep.
  void try_to_enter_arena() try {
    if (device().open_arena() == nullptr || device().is_paused()) return;
    InArena buffer = allocate_in_arena();
    CUdeviceptr old = 0;
    check(REAL(cuMemAddressReserve)(&old, size(), 0, 0, 0), "cuMemAddressReserve");
    const AtEnd unreserve{[&] { REAL(cuMemAddressFree)(old, size()); }};
    View whole{size(), 0, false, {access_for(device().ordinal())}};
    put_in_place(old, whole);
    const AtEnd unmap{[&] { REAL(cuMemUnmap)(old, size()); }};
    check(LIBVMM(vmm_copy)(device().arena(), data_of(buffer), pointer_to(old), size()));
    in_arena_ = std::move(buffer);
    REAL(cuMemRelease)(handle_);
    charge_.mark_pausable();
    make_movable();
  } catch (const Failure& failure) {
    if (failure.code != CUDA_ERROR_OUT_OF_MEMORY) throw;
  }

  [[nodiscard]] std::vector<CUmemAccessDesc> rights_at(CUdeviceptr address, int count) const {
    const ContextScope scope{device().context()};
    std::vector<CUmemAccessDesc> rights;
    for (int user = 0; user < count; ++user) {
      const CUmemLocation location = access_for(user).location;
      unsigned long long flags = 0;
      const CUresult result = REAL(cuMemGetAccess)(&flags, &location, address);
      if (user == device().ordinal()) check(result, "cuMemGetAccess");
      if (flags != 0) rights.push_back(access_for(user, static_cast<CUmemAccess_flags>(flags)));
    }
    return rights;
  }

  /// The driver's page tables take memory too.
  void put_in_place(CUdeviceptr address, View& view) const {
    const Handle handle = in_arena_ ? retain_in_arena() : handle_;
    CUresult result = REAL(cuMemMap)(address, view.size, view.offset, handle, 0);
    if (in_arena_) REAL(cuMemRelease)(handle);
    check(result, "cuMemMap", device(), 0);
    if (!view.rights.empty()) {
      result = REAL(cuMemSetAccess)(address, view.size, view.rights.data(), view.rights.size());
      if (result != CUDA_SUCCESS) REAL(cuMemUnmap)(address, view.size);
      check(result, "cuMemSetAccess", device(), 0);
    }
    view.is_in_place = true;
  }

  Chunks& chunks_;
  std::size_t size_;
  std::size_t allocation_size_;
  Charge charge_;
  Sleep sleep_;
  const char* tag_;
  InArena in_arena_{nullptr, Free{}};
  MovableChunks::Registration movable_;  // While it is in an arena.
  Handle handle_ = 0;                    // If it is not in an arena.
  std::map<CUdeviceptr, View> views_;
};

}  // namespace vmm::run
