#include "allocation.hpp"

#include <vmm.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "allocation_log.hpp"
#include "interpreter.hpp"
#include "routing.hpp"
#include "scope.hpp"
#include "tags.hpp"
#include "workspace_tables.hpp"

namespace vmm::torch {
namespace {

/// Never destroyed, because PyTorch's allocator may be gone by then.
std::vector<DataPtr>& placeholders = *new std::vector<DataPtr>;

std::atomic<BlockTest> is_to_be_avoided = nullptr;

/// PyTorch asks for a segment while it holds its lock. The arena may have to wait for a pause or a
/// resume, whose callbacks need that lock, or the GIL. So the attempt is given up with this, the
/// segment is made with neither held, and the next attempt finds it ready.
struct SegmentNeeded {
  const char* tag;
  std::size_t size;
};

/// It waits for a call that is changing the tag. A size of zero does no more than that.
vmm_status allocate_in_tag(int device, const char* tag, std::size_t size, void** data) {
  const WithoutGil released;
  return vmm_allocate(vmm_process_arena_if_open(device), size, tag, data);
}

[[noreturn]] void throw_last_error() { throw std::runtime_error{vmm_last_error()->message}; }

class Allocation;
thread_local Allocation* current_allocation = nullptr;

/// One tensor's block, over as many attempts as it takes.
class Allocation {
 public:
  Allocation(std::size_t size, const AskTorch& ask_torch)
      : size_(size), ask_torch_(ask_torch), outer_(std::exchange(current_allocation, this)) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    current_allocation = outer_;
    free_ready_segment();
  }

  DataPtr run() {
    destination_ = find_destination();
    std::size_t size = size_;
    while (true) {
      try {
        DataPtr block = attempt(size);
        if (!await_writable(block.device, block.data) || is_avoided(block)) {
          const auto lock = lock_state();
          placeholders.push_back(std::move(block));
          // Larger placeholders, so that a tiny tensor does not need thousands for each segment.
          if (size <= largest_small_size) size = std::min(2 * size, largest_small_size);
        } else if (std::exchange(size, size_) == size_) {
          note_block(destination_, block, size_, was_routed_);
          log_allocation(block.data);
          if (destination_.scope || destination_.capture) count_allocation_in_scope();
          return block;
        }
      } catch (const SegmentNeeded& needed) {
        make_segment(needed);
      } catch (const std::exception& error) {
        if (!is_out_of_memory(error) || !make_room(Cache::emptied_by_torch)) throw;
      }
    }
  }

  /// Runs under PyTorch's lock. Null means out of memory.
  void* take_segment(std::size_t size) {
    const bool is_routed = routed_ != nullptr && routed_->was_taken();
    // A backward pass allocates for a graph on other threads.
    const char* tag =
        destination_.capture && !is_routed ? destination_.capture->tag.c_str() : destination_.tag;
    if (tag == nullptr) {
      if (!is_routed) return library->default_malloc(size);
      void* plain = library->plain_malloc(size);
      if (plain != nullptr) {
        destination_.scope->plain_segments[reinterpret_cast<std::uintptr_t>(plain)] = size;
      }
      return plain;
    }
    if (is_out_of_memory_) return nullptr;
    if (ready_segment_ == nullptr || ready_size_ != size) throw SegmentNeeded{tag, size};
    return std::exchange(ready_segment_, nullptr);
  }

 private:
  DataPtr attempt(std::size_t size) {
    routed_ = nullptr;
    was_routed_ = false;
    if (destination_.pools == nullptr) return ask_torch_(size);
    const auto lock = lock_state();
    // Another thread's scope can have closed meanwhile, and then no routing may be opened for it.
    if (!destination_.scope->is_open) return ask_torch_(size);
    const RoutedAllocation routed{destination_.device, destination_.pools->for_size(size),
                                  destination_.scope_serial};
    routed_ = &routed;
    DataPtr block = ask_torch_(size);
    was_routed_ = routed.was_taken();
    return block;
  }

  /// Asked after the allocation, so that a pause either finds the block in use or is seen here.
  /// If the block is in the tag that the tensor is meant for, no other would do, and this throws.
  [[nodiscard]] bool await_writable(int device, const void* block) const {
    while (!is_writable(device, block)) {
      const char* tag = tag_around(device, block);
      void* nothing = nullptr;
      if (allocate_in_tag(device, tag, 0, &nothing) == VMM_OK) continue;
      if (destination_.tag != nullptr && std::string_view{tag} == destination_.tag) {
        throw_last_error();
      }
      return false;
    }
    return true;
  }

  [[nodiscard]] bool is_avoided(const DataPtr& block) const {
    const BlockTest test = is_to_be_avoided;
    return test != nullptr && !destination_.scope && test(block.device, block.data);
  }

  void make_segment(const SegmentNeeded& needed) {
    free_ready_segment();
    ready_size_ = needed.size;
    const vmm_status status =
        allocate_in_tag(destination_.device, needed.tag, needed.size, &ready_segment_);
    if (status == VMM_OK) return mark_ready_segment(needed.tag);
    if (status != VMM_OUT_OF_MEMORY) throw_last_error();
    // With no room to be made, the next attempt ends in PyTorch's usual error.
    is_out_of_memory_ = !make_room(Cache::not_emptied_yet);
  }

  void mark_ready_segment(std::string_view tag) const {
    const auto keeps = [&](const std::shared_ptr<Scope>& scope) {
      return scope && scope->marking == Marking::keep && scope->tag == tag;
    };
    if (!keeps(destination_.scope) && !keeps(destination_.capture)) return;
    const WithoutGil released;
    vmm_arena* arena = vmm_process_arena_if_open(destination_.device);
    if (vmm_mark(arena, ready_segment_, ready_size_, VMM_MARK_KEEP) != VMM_OK) throw_last_error();
  }

  /// PyTorch empties its own cache before it gives up, unless something of vmm's is in the way.
  enum class Cache { not_emptied_yet, emptied_by_torch };

  /// Takes the next step that may free memory: first the cheap one, then the one that can strand
  /// blocks, and last the eviction of idle models. False when none is left. Like PyTorch, it frees
  /// nothing during a capture.
  bool make_room(Cache cache) {
    const int device = library->current_device();
    if (!other_pools(device).empty()) return false;
    if (!std::exchange(has_emptied_cache_, true)) {
      const bool retired = retire_pools();
      if (empty_cache() || retired || cache == Cache::not_emptied_yet) return true;
    }
    if (!std::exchange(has_retired_to_fit_, true) && retire_pools_for(device, size_)) {
      empty_cache();
      return true;
    }
    // An allocation in a tag has evicted what it could already.
    return destination_.tag == nullptr && evict_models_for(device, size_);
  }

  void free_ready_segment() {
    if (ready_segment_ == nullptr) return;
    vmm_deallocate(vmm_process_arena_if_open(destination_.device),
                   std::exchange(ready_segment_, nullptr));
  }

  const std::size_t size_;
  const AskTorch& ask_torch_;
  Allocation* const outer_;
  Destination destination_;
  const RoutedAllocation* routed_ = nullptr;
  bool was_routed_ = false;
  void* ready_segment_ = nullptr;
  std::size_t ready_size_ = 0;
  bool has_emptied_cache_ = false;
  bool has_retired_to_fit_ = false;
  bool is_out_of_memory_ = false;
};

void* allocate_segment(std::size_t size, int /*device*/, Stream /*stream*/) {
  return current_allocation != nullptr ? current_allocation->take_segment(size)
                                       : library->default_malloc(size);
}

void free_segment(void* data, std::size_t /*size*/, int device, Stream /*stream*/) {
  if (tag_around(device, data) == nullptr) return library->runtime_free(data);
  vmm_deallocate(vmm_process_arena_if_open(device), data);
}

}  // namespace

DataPtr allocate(std::size_t size, const AskTorch& ask_torch) {
  return size == 0 ? ask_torch(0) : Allocation{size, ask_torch}.run();
}

void avoid_blocks(BlockTest test) noexcept { is_to_be_avoided = test; }

SegmentFunctions segment_functions() noexcept { return {allocate_segment, free_segment}; }

bool empty_cache(PoolId pool) {
  const WithoutGil released;
  free_workspaces_of_dead_pools();
  const auto lock = lock_state();
  const bool was_routing = end_own_routings();
  const bool had_placeholders = free_placeholders();
  retire_pools_of_dead_graphs();
  library->original().empty_cache(library->allocator(), pool);
  return was_routing || had_placeholders;
}

bool free_placeholders() {
  const auto lock = lock_state();
  return !std::exchange(placeholders, {}).empty();
}

}  // namespace vmm::torch
