// The two calls that free device memory of any kind.

#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/captures.hpp"
#include "stand_ins/cuda/driver/graph_memory.hpp"
#include "stand_ins/cuda/driver/pool.hpp"
#include "stand_ins/cuda/driver/streams.hpp"

namespace vmm::cuda_stand_in {
namespace {

/// Work before `done` may still use the memory.
void free_stream_ordered(CUdeviceptr address, const Point& done) {
  if (allocation_from(address).kind == Allocation::Kind::graph) {
    return free_graph_memory(address, done);
  }
  const Allocation freed = std::move(allocations().extract(address).mapped());
  freed.pool->free(address, freed.size, done);
}

}  // namespace

extern "C" {

CUresult cuMemFree(CUdeviceptr address) {
  return serve([&](DriverLock& lock) {
    require_no_destroyed_context();
    require_capture_mode_allows();
    if (address == 0) return;
    const Allocation& allocation = allocation_from(address);
    require(!allocation.is_host_memory() && allocation.kind != Allocation::Kind::opened);
    if (allocation.context == nullptr) return free_stream_ordered(address, {});
    wait_and_free(address, lock);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return serve([&] {
    Stream& stream = stream_of(handle);
    if (address == 0) return;
    if (stream.capture) return add_free_node(stream.capture->valid_graph(), address);
    const Point done = mark(stream);
    require_capture_mode_allows();
    const Allocation& allocation = allocation_from(address);
    if (allocation.context == nullptr) return free_stream_ordered(address, done);
    require(allocation.kind != Allocation::Kind::managed, CUDA_ERROR_NOT_SUPPORTED);
    require(allocation.kind == Allocation::Kind::plain);
    free_after(address, done);
  });
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
