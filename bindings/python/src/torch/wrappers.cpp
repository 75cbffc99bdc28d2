#include "wrappers.hpp"

#include <cstddef>
#include <memory>
#include <utility>

#include "allocation.hpp"
#include "interpreter.hpp"
#include "routing.hpp"
#include "tags.hpp"
#include "torch_library.hpp"
#include "workspaces.hpp"

namespace vmm::torch {
namespace {

DataPtr own_raw_block(void* data) {
  return {.data = data,
          .owner = {data, [](void* block) { library->raw_delete(block); }},
          .device = static_cast<DeviceIndex>(library->current_device())};
}

bool is_tagged_and_capturable(Stream stream, const DataPtr& workspace) {
  return can_be_captured(stream) && tag_around(workspace.device, workspace.data) != nullptr;
}

DataPtr wrap_allocate(void* allocator, std::size_t size) {
  return allocate(size, [=] { return library->original().allocate(allocator, size); });
}

void* wrap_raw_alloc(void* allocator, std::size_t size) {
  const auto ask = [=] { return own_raw_block(library->original().raw_alloc(allocator, size)); };
  return allocate(size, ask).owner.release();
}

void* wrap_raw_alloc_with_stream(void* allocator, std::size_t size, Stream stream) {
  const auto ask = [=] {
    return own_raw_block(library->original().raw_alloc_with_stream(allocator, size, stream));
  };
  return allocate(size, ask).owner.release();
}

/// A `MemPool` names itself when it is dropped. Other callers want every pool's empty segments.
void wrap_empty_cache(void* /*allocator*/, PoolId pool) {
  if (pool == PoolId{}) retire_pools(Urgency::routine);
  empty_cache(pool);
}

/// This may be a capture. With the workspaces in tags gone it makes its own, in the graph's pool.
void wrap_begin_routing(void* /*allocator*/, DeviceIndex device, PoolId pool, Filter filter) {
  drop_workspaces(is_tagged_and_capturable);
  const auto lock = lock_state();
  begin_other_routing(device, pool, std::move(filter));
}

void wrap_end_routing(void* /*allocator*/, DeviceIndex device, PoolId pool) {
  const auto lock = lock_state();
  end_other_routing(device, pool);
}

}  // namespace

void install_wrappers(const char* path) {
  auto torch = std::make_unique<TorchLibrary>(path, segment_functions());
  connect_workspaces(*torch);
  library = torch.release();
  // Graphs that were captured before now may use these, for nobody knows how long.
  [[maybe_unused]] static const auto* kept =
      new WorkspaceShares(share_workspaces(is_tagged_and_capturable));
  library->wrap_allocator({wrap_allocate, wrap_raw_alloc, wrap_raw_alloc_with_stream,
                           wrap_empty_cache, wrap_begin_routing, wrap_end_routing});
}

}  // namespace vmm::torch
