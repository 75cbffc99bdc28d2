#include "wrappers.hpp"

#include <cstddef>
#include <memory>
#include <utility>

#include "allocation.hpp"
#include "interpreter.hpp"
#include "routing.hpp"
#include "torch_library.hpp"
#include "workspaces.hpp"

namespace vmm::torch {
namespace {

DataPtr own_raw_block(void* data) {
  return {.data = data,
          .owner = {data, [](void* block) { library->raw_delete(block); }},
          .device = static_cast<DeviceIndex>(library->current_device())};
}

DataPtr wrap_allocate(void* allocator, std::size_t size) {
  return allocate(
      size, [=](std::size_t asked) { return library->original().allocate(allocator, asked); });
}

void* wrap_raw_alloc(void* allocator, std::size_t size) {
  const auto ask = [=](std::size_t asked) {
    return own_raw_block(library->original().raw_alloc(allocator, asked));
  };
  return allocate(size, ask).owner.release();
}

void* wrap_raw_alloc_with_stream(void* allocator, std::size_t size, Stream stream) {
  const auto ask = [=](std::size_t asked) {
    return own_raw_block(library->original().raw_alloc_with_stream(allocator, asked, stream));
  };
  return allocate(size, ask).owner.release();
}

/// A `MemPool` names itself when it is dropped. Other callers want every pool's empty segments.
void wrap_empty_cache(void* /*allocator*/, PoolId pool) {
  if (pool == PoolId{}) retire_pools();
  empty_cache(pool);
}

void wrap_begin_routing(void* /*allocator*/, DeviceIndex device, PoolId pool, Filter filter) {
  switch_workspaces(device, [&] {
    const auto lock = lock_state();
    begin_other_routing(device, pool, std::move(filter));
  });
}

void wrap_end_routing(void* /*allocator*/, DeviceIndex device, PoolId pool) {
  switch_workspaces(device, [&] {
    const auto lock = lock_state();
    end_other_routing(device, pool);
    free_placeholders();  // PyTorch's compiler accounts for every block in its pools.
  });
}

}  // namespace

void install_wrappers(const char* path) {
  auto torch = std::make_unique<TorchLibrary>(path, segment_functions());
  connect_workspace_tables(*torch);
  library = torch.release();
  // Graphs that were captured before now may use these, for nobody knows how long.
  [[maybe_unused]] static const auto* kept =
      new WorkspaceShares(share_workspaces(is_tagged_and_capturable));
  library->wrap_allocator({wrap_allocate, wrap_raw_alloc, wrap_raw_alloc_with_stream,
                           wrap_empty_cache, wrap_begin_routing, wrap_end_routing});
}

}  // namespace vmm::torch
