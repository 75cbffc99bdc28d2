#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "common/channel.hpp"
#include "shim/model/allocations.hpp"
#include "shim/model/graphs.hpp"
#include "shim/model/handles.hpp"
#include "shim/model/imports.hpp"
#include "shim/model/network_cards.hpp"
#include "shim/model/pools.hpp"

namespace vmm::run {

/// The driver's objects as the program sees them, each with the owner and the lifetime that cuda.h
/// gives it. It knows nothing of other programs: a lack of room is a `Shortage`. It is thread-safe.
class Objects {
  Chunks chunks_;  // It comes before its users.

 public:
  explicit Objects(std::deque<Device>& devices) noexcept : devices_(devices) {}

  // What a sleep and a wake need.

  /// Waiting for the device would cancel a capture.
  [[nodiscard]] bool has_capture() const noexcept { return captures.any(); }

  /// What the program has with which the driver cannot restore its contexts, or null. libvmm checks
  /// its own memory, which includes that of `imports`, but not a chunk that has left its arena.
  [[nodiscard]] const char* obstacle_to_restore() const noexcept {
    const auto has_offloaded = [](const Device& each) { return each.status().offloaded != 0; };
    if (std::ranges::any_of(devices_, has_offloaded)) return "offloaded memory";
    return obstacle_to_restore_;
  }

  /// Every context that can have work. None may end while the result is in use.
  [[nodiscard]] std::vector<CUcontext> live_contexts() const {
    std::vector<CUcontext> live = contexts.list(Contexts::Context::Kind::created, std::nullopt);
    for (const Device& each : devices_) {
      if (CUcontext primary = each.active_context()) live.push_back(primary);
    }
    return live;
  }

  /// Waits for all work on the devices, and completes the frees that waited for it.
  void settle() {
    for (CUcontext context : live_contexts()) synchronize(context);
    allocations.finish_ordered_frees();
    imports.unmap_closed();
  }

  /// After `settle`, and before the device releases its memory.
  void take_mappings_away(const Device& device) {
    pools.drop_idle_chunks(device);
    if (std::ranges::none_of(devices_, &Device::is_paused)) keep_what_others_may_use();
    allocations.forget_peer_access(device);
    const std::lock_guard lock{chunks_.mutex};
    for (Chunk* chunk : chunks_.all) {
      if (&chunk->device() == &device) chunk->take_mappings_away(device_count());
    }
  }

  /// After every device has resumed. After a failure it can be tried again.
  void put_mappings_back() {
    allocations.update_peer_access();
    const std::lock_guard lock{chunks_.mutex};
    for (Chunk* chunk : chunks_.all) chunk->put_mappings_back();
  }

  // What an overflow needs.

  [[nodiscard]] MovableChunks& movable_chunks() noexcept { return chunks_.movable; }

  /// Gives `move` the movable chunks of a device. All devices must be idle, and `put_mappings_back`
  /// comes next, even if this throws.
  template <class Move>
  void move_chunks(const Device& device, Move move) {
    keep_what_others_may_use();
    allocations.forget_peer_access(device);
    const std::lock_guard lock{chunks_.mutex};
    chunks_.movable.with_all_of(device, move);
  }

  /// For a call that is about to `share` these addresses. It can throw `IsOffloaded`.
  void require_on_device(Range range) {
    if (settings().overflow == 0) return;
    std::vector<Range> in_arenas{range};  // Plain allocations have no other addresses.
    const std::lock_guard lock{chunks_.mutex};
    for (const Chunk* chunk : chunks_.all) {
      if (chunk->is_mapped_in(range)) in_arenas.push_back(chunk->range_in_arena());
    }
    chunks_.movable.require_on_device(std::move(in_arenas));
  }

  /// Answers another process that opens an IPC handle. The request's `bytes` is the buffer's id.
  void export_buffer(const Request& request, const Channel& channel) const {
    const std::optional<Buffer> buffer = allocations.find(request.address);
    if (!buffer || buffer->id != request.bytes) throw std::runtime_error{"it has been freed"};
    channel.send(Reply{});
    const Device& device = devices_.at(static_cast<std::size_t>(buffer->device));
    check(LIBVMM(vmm_export_buffer)(device.arena(), pointer_to(buffer->block.start),
                                    channel.socket()));
  }

  // What involves several kinds of object.

  [[nodiscard]] int device_count() const noexcept { return static_cast<int>(devices_.size()); }

  void note_import() noexcept { obstacle_to_restore_ = "imported memory"; }
  void note_host_memory() noexcept { obstacle_to_restore_ = "a handle or a pool of host memory"; }

  /// For work that a graphics API will run, at a time that no call of CUDA shows.
  void note_unseen_work() noexcept { has_unseen_work_ = true; }

  /// Nothing for memory that the driver itself can answer for.
  [[nodiscard]] std::optional<Buffer> find(CUdeviceptr address) const {
    if (auto buffer = find_allocation(address)) return buffer;
    return handles.find(address);
  }

  /// The same, but not for the program's own mappings.
  [[nodiscard]] std::optional<Buffer> find_allocation(CUdeviceptr address) const {
    if (auto buffer = allocations.find(address)) return buffer;
    if (auto buffer = pools.find(address)) return buffer;
    return imports.find(address);
  }

  /// Whether the shim has mapped any of these addresses itself. The driver would take them for
  /// mappings of the program's.
  [[nodiscard]] bool owns(Range range) const {
    return allocations.owns(range) || pools.owns(range) || imports.owns(range) ||
           chunks_.in_arenas.overlaps(range);
  }

  void set_synchronizes_copies(const Buffer& buffer) {
    allocations.set_synchronizes_copies(buffer);
    pools.set_synchronizes_copies(buffer);
    imports.set_synchronizes_copies(buffer);
  }

  /// The program must be awake.
  void update_peer_access() {
    allocations.update_peer_access();
    imports.update_peer_access();
  }

  /// Keeps the memory at these addresses resident from now on, since somebody else may use it.
  void share(Range range) {
    allocations.share(range);
    pools.share(range);
    handles.share(range);
  }

  /// For the end of each wait for a stream, an event or a context.
  void note_synchronization() {
    allocations.finish_ordered_frees();
    pools.note_synchronization();
  }

  /// Gives back what the program has freed and still holds.
  Pools::Given give_back_unused(const Device& device) {
    Pools::Given given = pools.give_back(device);
    given.is_any |= allocations.finish_ordered_frees();
    if (!given.is_any) given.is_any = graphs.trim(device);
    given.may_be_more |= allocations.has_ordered_frees();
    return given;
  }

  /// Calls `allocate`, and again for as long as unused memory can make room for its `bytes`.
  template <class Allocate>
  auto with_room(const Device& device, std::size_t bytes, Allocate allocate) {
    for (std::optional<Time> deadline;;) {
      try {
        return allocate();
      } catch (const PoolIsFull&) {
        throw;
      } catch (Failure& failure) {
        if (failure.code != CUDA_ERROR_OUT_OF_MEMORY) throw;
        if (auto* lack = dynamic_cast<OutOfRoom*>(&failure))
          lack->requested_bytes = std::max(lack->bytes, bytes);
        const bool can_fit = bytes <= std::min(device.total_bytes(), device.limit().bytes()) +
                                          device.overflow().bytes();
        if (!deadline) deadline = now() + (can_fit ? patience_for_frees : Duration{});
        if (!wait_for_unused(device, *deadline) || !can_fit) throw;
      }
    }
  }

  /// For a context that is about to end, with all that it owns. It works during a sleep too.
  void forget(CUcontext context) {
    captures.forget(context);
    contexts.remove_peers_of(context);
    pools.forget(context);
    imports.forget(context);
    allocations.forget(context);
  }

  /// After `forget`, and awake: takes what outlives the primary context out of the arena, closes
  /// that, and has `end_in_driver` end the context.
  template <class End>
  CUresult close_arena(Device& device, End end_in_driver) {
    const std::lock_guard lock{chunks_.mutex};
    for (Chunk* chunk : chunks_.all) {
      if (&chunk->device() == &device) chunk->leave_arena();
    }
    device.close_arena();
    return end_in_driver();
  }

  /// Held while a primary context is retained, released or reset.
  std::mutex primary_mutex;
  Contexts contexts;
  Captures captures;
  Allocations allocations{contexts, captures, chunks_.movable};
  Handles handles{chunks_};
  Pools pools{chunks_};
  Imports imports{contexts, captures};
  Graphs graphs;

 private:
  /// A stream may never reach a free, so an allocation does not wait for that without an end.
  static constexpr Duration patience_for_frees = std::chrono::seconds{1};

  bool wait_for_unused(const Device& device, Time deadline) {
    for (;; std::this_thread::sleep_for(std::chrono::microseconds{200})) {
      const Pools::Given given = give_back_unused(device);
      if (given.is_any || !given.may_be_more || now() >= deadline) return given.is_any;
    }
  }

  void keep_what_others_may_use() {
    constexpr Range everything{0, unlimited};
    if (has_unseen_work_) {
      share(everything);
    } else if (may_have_registered_gpu_memory()) {
      allocations.share(everything);
      handles.share_all_that_is_rdma_capable();
    }
  }

  std::deque<Device>& devices_;
  std::atomic<const char*> obstacle_to_restore_ = nullptr;
  std::atomic<bool> has_unseen_work_ = false;
};

}  // namespace vmm::run
