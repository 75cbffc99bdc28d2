#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "shim/model/buffer.hpp"
#include "shim/model/captures.hpp"
#include "shim/model/chunk.hpp"
#include "shim/model/contexts.hpp"
#include "shim/model/peer_rights.hpp"
#include "shim/overflow/host_room.hpp"
#include "shim/overflow/placement.hpp"

namespace vmm::run {

/// The program's plain, pitched and managed allocations, which end with their context. Those of a
/// primary context lie in *blocks*, which are buffers of the arena. As with the driver, a large one
/// has a block of its own, and small ones share a page. It is thread-safe.
class Allocations {
 public:
  /// Makes the program's call as it was given.
  using AskDriver = std::function<CUresult()>;
  using AllocateInDriver = std::function<CUresult(CUdeviceptr& address)>;

  Allocations(const Contexts& contexts, const Captures& captures, MovableChunks& movable) noexcept
      : contexts_(contexts), captures_(captures), movable_(movable) {}

  /// As `cuMemAlloc`, in the current context, which is on `device`.
  CUdeviceptr allocate(Device& device, std::size_t size, const AllocateInDriver& ask_driver) {
    if (!is_in_primary_context(device)) return allocate_in_driver(device, size, ask_driver);
    // Programs outside `vmm run` can open only the driver's IPC handles, so it gets the first few.
    const std::size_t rounded = round_up(size, allocation_alignment);
    if (size < device.page_size() && first_small_bytes_ + rounded <= most_first_small_bytes) {
      return add_of_driver(device, size, ask_driver, rounded);
    }
    const CUdeviceptr address = rounded < device.page_size()
                                    ? take_part_of_page(device, rounded)
                                    : add_block(device, round_up(size, device.page_size()));
    const std::lock_guard lock{mutex_};
    in_blocks_.emplace(address, InBlock{{address, size}});
    return address;
  }

  /// It cannot be paused, but it is counted.
  CUdeviceptr allocate_in_driver(Device& device, std::size_t size,
                                 const AllocateInDriver& ask_driver) {
    return add_of_driver(device, size, ask_driver, 0);
  }

  /// As `cuMemFree`. An address that it does not know goes to the driver.
  void free(CUdeviceptr address, const AskDriver& ask_driver) {
    if (!is_start_in_block(address)) return free_in_driver(address, ask_driver);
    const Range range = take(address);
    std::unique_lock lock{mutex_};
    const Device& device = block_of(range).device();
    const bool is_whole_block = range.size == block_of(range).range.size;
    lock.unlock();
    for (const auto& [user, ordinal] : contexts_.users_of(device.context()))
      captures_.wait_for(user);
    const std::optional<Captures::Exclusion> no_captures = captures_.try_exclude();
    if (!no_captures) {
      synchronize_beside_captures(device.context());
    } else if (!is_whole_block) {  // For a whole one, `vmm_deallocate` waits.
      synchronize(device.context());
    }
    const Blocks::node_type block = give_back(range);
    if (!block) return;
    if (!no_captures) return free_without_waiting(block.mapped());
    check(LIBVMM(vmm_deallocate)(device.arena(), pointer_to(block.key())));
    device.publish();
  }

  /// As `cuMemFreeAsync`, on a stream that is not capturing.
  void free(CUdeviceptr address, CUstream stream, const AskDriver& ask_driver) {
    if (!is_start_in_block(address)) return free_in_driver(address, ask_driver);
    std::list<OrderedFree> added;
    added.emplace_back(stream).fence.move_to_end_of(stream);
    added.back().range = take(address);
    const std::lock_guard lock{mutex_};
    ordered_.splice(ordered_.end(), added);
    has_ordered_frees_ = true;
  }

  [[nodiscard]] bool has_ordered_frees() const noexcept { return has_ordered_frees_; }

  /// For the frees that their streams have passed. False if there were none.
  bool finish_ordered_frees() {
    if (!has_ordered_frees_) return false;
    const std::shared_lock no_context_ends{ending_};
    std::vector<Range> passed;
    {
      const std::lock_guard lock{mutex_};
      ordered_.remove_if([&](const OrderedFree& each) {
        return each.fence.is_passed() && (passed.push_back(each.range), true);
      });
      has_ordered_frees_ = !ordered_.empty();
    }
    for (const Range range : passed) {
      if (const auto block = give_back(range)) free_without_waiting(block.mapped());
    }
    return !passed.empty();
  }

  /// For a context that is about to end. It works during a sleep too.
  void forget(CUcontext context) {
    std::unique_lock lock{mutex_};
    for (const OrderedFree& each : ordered_) {
      if (each.fence.context() == context) each.fence.wait();
    }
    lock.unlock();
    finish_ordered_frees();
    const std::lock_guard no_frees{ending_};
    lock.lock();
    std::erase_if(of_driver_, [&](const auto& entry) {
      if (entry.second.context == context) first_small_bytes_ -= entry.second.first_small_bytes;
      return entry.second.context == context;
    });
    const auto ends = [&](Range range) { return block_of(range).device().context() == context; };
    std::erase_if(in_blocks_, [&](const auto& entry) { return ends(entry.second.range); });
    ordered_.remove_if([&](const OrderedFree& each) { return ends(each.range); });
    for (auto& [start, block] : blocks_) {
      if (block.device().context() == context) block.movable.reset();
    }
    std::erase_if(blocks_, [&](const auto& entry) {
      const Device& device = entry.second.device();
      if (device.context() != context) return false;
      unused_parts_.erase(&device);
      LIBVMM(vmm_deallocate)(device.arena(), pointer_to(entry.first));  // Or the arena's end does.
      return true;
    });
  }

  /// Whether any of the addresses are a block's, in use or not.
  [[nodiscard]] bool owns(Range range) const {
    const std::lock_guard lock{mutex_};
    return find_overlap(blocks_, range) != nullptr;
  }

  /// Nothing for an allocation of the driver's.
  [[nodiscard]] std::optional<Buffer> find(CUdeviceptr address) const {
    const std::lock_guard lock{mutex_};
    const InBlock* found = find_around(in_blocks_, address);
    if (found == nullptr) return std::nullopt;
    const Block& block = block_of(found->range);
    return Buffer{.range = found->range,
                  .id = found->id,
                  .device = block.device().ordinal(),
                  .block = block.range,
                  .block_id = block.id,
                  .context = block.device().context(),
                  .synchronizes_copies = found->synchronizes_copies};
  }

  void set_synchronizes_copies(const Buffer& buffer) {
    const std::lock_guard lock{mutex_};
    if (InBlock* found = find_around(in_blocks_, buffer.range.start))
      found->synchronizes_copies = buffer.synchronizes_copies;
  }

  /// Keeps the blocks under a range resident from now on, since somebody else may use them.
  void share(Range range) {
    const std::lock_guard lock{mutex_};
    while (Block* block = find_overlap(blocks_, range)) {
      range = {block->range.end(), excess(range.end(), block->range.end())};
      if (block->charge.stays()) continue;
      Device& device = block->device();
      block->movable.reset();
      check(LIBVMM(vmm_move_buffer)(device.arena(), pointer_to(block->range.start), shared_tag));
      block->charge.mark_staying();
      device.publish();
    }
  }

  /// After a change of peer access, and after a wake.
  void update_peer_access() {
    const std::lock_guard lock{mutex_};
    for (auto& [start, block] : blocks_) update_peer_access(block);
  }

  /// For a sleep or a move.
  void forget_peer_access(const Device& device) {
    const std::lock_guard lock{mutex_};
    for (auto& [start, block] : blocks_) {
      if (&block.device() == &device && !block.charge.stays()) block.peer_rights.mark_lost();
    }
  }

 private:
  static constexpr std::size_t most_first_small_bytes = std::size_t{16} << 20U;

  struct Block {
    [[nodiscard]] Device& device() const noexcept { return charge.device(); }

    Range range;
    Charge charge;
    std::uint64_t id = new_id();
    PeerRights peer_rights = {};
    MovableChunks::Registration movable = {};  ///< Until it is shared, or about to be freed.
  };
  using Blocks = std::map<CUdeviceptr, Block>;

  struct InBlock {
    Range range;
    std::uint64_t id = new_id();
    bool synchronizes_copies = false;
  };

  struct OfDriver {
    Charge charge;
    CUcontext context;
    std::size_t first_small_bytes;
  };

  struct OrderedFree {
    explicit OrderedFree(CUstream stream) : fence(stream) {}

    Fence fence;
    Range range;
  };

  /// If so, the device's arena is open.
  bool is_in_primary_context(Device& device) const {
    CUcontext context = current_context();
    if (contexts_.is(context, Contexts::Context::Kind::created) || device.open_arena() == nullptr)
      return false;
    return context == device.context() || contexts_.is(context, Contexts::Context::Kind::green);
  }

  CUdeviceptr add_of_driver(Device& device, std::size_t size, const AllocateInDriver& ask_driver,
                            std::size_t first_small_bytes) {
    Charge charge{device, round_up(size, allocation_alignment)};
    CUdeviceptr address = 0;
    check(ask_driver(address), "cuMemAlloc", device, size);
    charge.mark_staying();
    CUcontext context = current_context();
    if (contexts_.is(context, Contexts::Context::Kind::green)) context = device.active_context();
    const std::lock_guard lock{mutex_};
    first_small_bytes_ += first_small_bytes;
    of_driver_.emplace(address, OfDriver{std::move(charge), context, first_small_bytes});
    return address;
  }

  /// It is taken out first, since another thread may be given the address at once.
  void free_in_driver(CUdeviceptr address, const AskDriver& ask_driver) {
    std::unique_lock lock{mutex_};
    auto node = of_driver_.extract(address);
    lock.unlock();
    const CUresult result = ask_driver();
    if (node && result == CUDA_SUCCESS) {
      first_small_bytes_ -= node.mapped().first_small_bytes;
    } else if (node) {
      lock.lock();
      of_driver_.insert(std::move(node));
    }
    check(result, "cuMemFree");
  }

  static void* allocate_in_arena(const Charge& charge) {
    const Device& device = charge.device();
    const std::size_t size = charge.bytes() + charge.offloaded_bytes();
    void* data = nullptr;
    if (device.overflow().bytes() == 0) {
      check(LIBVMM(vmm_allocate)(device.arena(), size, pausable_tag, &data), device.ordinal(),
            size);
      return data;
    }
    vmm_allocate_options options{};
    options.struct_size = sizeof options;
    options.offloaded_bytes = charge.offloaded_bytes();
    options.chunk_size = movable_chunk_size(device);
    const auto allocate = [&] {
      return LIBVMM(vmm_allocate_with)(device.arena(), size, pausable_tag, &options, &data);
    };
    check_offloading(with_host_room(device, allocate), device, charge.bytes());
    return data;
  }

  CUdeviceptr add_block(Device& device, std::size_t size) {
    Charge charge{device, size, bytes_to_offload(device, size, movable_chunk_size(device))};
    void* const data = allocate_in_arena(charge);
    Block block{{address_of(data), size}, std::move(charge)};
    const std::lock_guard lock{mutex_};
    try {
      update_peer_access(block);
    } catch (...) {
      free_without_waiting(block);
      throw;
    }
    Block& added = blocks_.emplace(address_of(data), std::move(block)).first->second;
    added.movable = movable_.add({.range = added.range,
                                  .chunk_size = movable_chunk_size(device),
                                  .allocation_size = size,
                                  .charge = &added.charge});
    device.publish();
    return address_of(data);
  }

  CUdeviceptr take_part_of_page(Device& device, std::size_t size) {
    const std::size_t page = device.page_size();
    std::unique_lock lock{mutex_};
    RangeSet& unused = unused_parts_.try_emplace(&device, page).first->second;
    if (const auto address = unused.take(size)) return *address;
    lock.unlock();
    const CUdeviceptr address = add_block(device, page);
    lock.lock();
    unused.add({address + size, page - size});
    return address;
  }

  [[nodiscard]] const Block& block_of(Range range) const {
    return *find_around(blocks_, range.start);
  }

  /// Throws for any other address in a block.
  [[nodiscard]] bool is_start_in_block(CUdeviceptr address) const {
    const std::lock_guard lock{mutex_};
    if (in_blocks_.contains(address)) return true;
    if (find_around(blocks_, address) == nullptr) return false;
    throw Failure{CUDA_ERROR_INVALID_VALUE, "no allocation starts there"};
  }

  /// Ends an allocation for the program, and returns the addresses that it takes up.
  Range take(CUdeviceptr address) {
    const std::lock_guard lock{mutex_};
    const auto node = in_blocks_.extract(address);
    if (!node) throw Failure{CUDA_ERROR_INVALID_VALUE, "it has been freed already"};
    const Range range{address, round_up(node.mapped().range.size, allocation_alignment)};
    const Block& block = block_of(range);
    return range.size < block.device().page_size() ? range : block.range;
  }

  /// For addresses that no work uses. Returns their block, if that is unused now.
  Blocks::node_type give_back(Range range) {
    const std::lock_guard lock{mutex_};
    const Block& block = block_of(range);
    if (range.size != block.range.size) {
      RangeSet& unused = unused_parts_.at(&block.device());
      unused.add(range);
      if (!unused.has(block.range)) return {};
      unused.remove(block.range);
    }
    Blocks::node_type unused_block = blocks_.extract(block.range.start);
    unused_block.mapped().movable.reset();
    return unused_block;
  }

  static void free_without_waiting(const Block& block) {
    const Device& device = block.device();
    const ContextScope scope{device.context()};
    const SideStream& stream = device.side_stream();
    check(
        LIBVMM(vmm_deallocate_async)(device.arena(), pointer_to(block.range.start), stream.get()));
    stream.wait();
    check(LIBVMM(vmm_trim)(device.arena(), 0, nullptr));
    device.publish();
  }

  void update_peer_access(Block& block) const {
    block.peer_rights.update(block.range, block.device(), block.device().context(), contexts_);
  }

  const Contexts& contexts_;
  const Captures& captures_;
  MovableChunks& movable_;
  std::shared_mutex ending_;  // Keeps the end of a context from frees that other calls finish.
  mutable std::mutex mutex_;
  Blocks blocks_;
  std::map<const Device*, RangeSet> unused_parts_;  // Of the blocks for small allocations.
  std::map<CUdeviceptr, InBlock> in_blocks_;
  std::map<CUdeviceptr, OfDriver> of_driver_;
  std::list<OrderedFree> ordered_;
  std::atomic<bool> has_ordered_frees_ = false;
  std::atomic<std::size_t> first_small_bytes_ = 0;
};

}  // namespace vmm::run
