#include "stand_ins/cuda/driver/pool.hpp"

#include <iterator>
#include <memory>
#include <tuple>
#include <utility>

#include "stand_ins/cuda/driver/allocations.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/devices.hpp"

namespace vmm::cuda_stand_in {

int device_of_pool(CUmemLocation location, CUmemAllocationType type) {
  require(type == CU_MEM_ALLOCATION_TYPE_PINNED || type == CU_MEM_ALLOCATION_TYPE_MANAGED);
  if (type == CU_MEM_ALLOCATION_TYPE_MANAGED && location.type == CU_MEM_LOCATION_TYPE_NONE) {
    return on_host;
  }
  return device_at(location, CUDA_ERROR_INVALID_VALUE);
}

Pool::Pool(const CUmemPoolProps& properties, Origin origin)
    : properties_(properties),
      origin_(origin),
      device_(device_of_pool(properties.location, properties.allocType)),
      extent_(round_up(std::min(properties.maxSize != 0 ? properties.maxSize : SIZE_MAX,
                                2 * settings().capacity),
                       pool_chunk_size)),
      access_{{device_, Access::read_write}} {}

Pool::~Pool() {
  if (begin_ == 0) return;
  address_space().unmap(begin_, extent_);
  address_space().unreserve(begin_, extent_);
}

CUdeviceptr Pool::allocate(std::size_t size, Stream& stream) {
  if (begin_ == 0) {
    begin_ = address_space().reserve(extent_, 0, 0, Owner::driver);
    pages_ = set_pages_aside(extent_);
    free_.add(begin_, extent_);
  }
  const std::size_t rounded = round_up(std::min(size, extent_ + 1), allocation_alignment);
  CUdeviceptr address = find_place(rounded, stream);
  if (address == 0 && size <= extent_) {
    release_unused_memory();
    address = find_place(rounded, stream);
  }
  // The driver grows a pool to its maximum before it finds that too small.
  if (address == 0 && properties_.maxSize != 0) reserved.high = std::max(reserved.high, extent_);
  require(address != 0, CUDA_ERROR_OUT_OF_MEMORY);
  map_chunks(address, rounded);
  take_over_pending_frees(address, rounded, stream);
  free_.remove(address, rounded);
  used.set(used.current + size);
  ++allocation_count_;
  return address;
}

void Pool::free(CUdeviceptr address, std::size_t size, const Point& done) {
  if (origin_ == Origin::imported) return unmap_around(address);
  const std::size_t rounded = round_up(size, allocation_alignment);
  free_.add(address, rounded);
  --allocation_count_;
  // Driver 580 goes on counting memory as used after `cuMemFree`.
  if (!done.queue) return release_above_threshold();
  pending_[address] = {rounded, done};
  used.set(used.current - size);
}

void Pool::trim_to(std::size_t keep) {
  for (auto chunk = chunks_.end(); chunk != chunks_.begin();) {
    if (reserved.current - pool_chunk_size < keep) return;
    const CUdeviceptr address = *--chunk;
    if (!free_.contains(address, pool_chunk_size)) continue;
    if (overlaps(pending_, address, pool_chunk_size)) continue;
    address_space().unmap(address, pool_chunk_size);
    chunk = chunks_.erase(chunk);
    reserved.set(reserved.current - pool_chunk_size);
  }
}

void Pool::release_above_threshold() {
  trim_to(options.release_threshold / pool_chunk_size * pool_chunk_size);
}

void Pool::synchronize(const Awaited& awaited) {
  std::erase_if(pending_, [&](const auto& entry) {
    return awaited(entry.second.done) && entry.second.done.is_reached();
  });
  release_above_threshold();
}

void Pool::set_access(int device, Access access) {
  access_[device] = access;
  for (const CUdeviceptr chunk : chunks_) {
    address_space().set_access(chunk, pool_chunk_size, device, access);
  }
}

Access Pool::access_of(int device) const {
  return access_.contains(device) ? access_.at(device) : Access::none;
}

bool Pool::may_reuse(const PendingFree& pending, const Stream& stream) const {
  return pending.done.queue == stream.queue ||
         (options.follows_event_dependencies && stream.follows(pending.done)) ||
         (options.reuses_finished_frees && pending.done.is_reached());
}

CUdeviceptr Pool::chunk_at(CUdeviceptr address) const {
  return address - (address - begin_) % pool_chunk_size;
}

std::size_t Pool::missing_bytes(CUdeviceptr address, std::size_t size) const {
  std::size_t bytes = 0;
  for (CUdeviceptr chunk = chunk_at(address); chunk < address + size; chunk += pool_chunk_size) {
    if (!chunks_.contains(chunk)) bytes += pool_chunk_size;
  }
  return bytes;
}

/// The place that needs the fewest new chunks, and of those the one in the smallest range, or 0.
CUdeviceptr Pool::best_fit(const FreeRanges& ranges, std::size_t size) const {
  std::tuple<std::size_t, std::size_t, CUdeviceptr> best{SIZE_MAX, 0, 0};
  for (const auto& [start, length] : ranges.sizes()) {
    if (length < size) continue;
    best = std::min(best, {missing_bytes(start, size), length, start});
    const auto mapped = chunks_.lower_bound(start);
    if (mapped != chunks_.end() && *mapped + size <= start + length) {
      best = std::min(best, {missing_bytes(*mapped, size), length, *mapped});
    }
  }
  return std::get<2>(best);
}

bool Pool::has_room_for(CUdeviceptr address, std::size_t size) const {
  if (address == 0) return false;
  const std::size_t missing = missing_bytes(address, size);
  return missing == 0 || device_ == on_host || missing <= capacity().free_bytes(device_);
}

/// 0 if there is none. Memory that another stream has yet to free is the last choice.
CUdeviceptr Pool::find_place(std::size_t size, const Stream& stream) const {
  FreeRanges reusable = free_;
  for (const auto& [address, pending] : pending_) {
    if (!may_reuse(pending, stream)) reusable.remove(address, pending.size);
  }
  CUdeviceptr address = best_fit(reusable, size);
  if (!has_room_for(address, size) && options.adds_dependencies) address = best_fit(free_, size);
  return has_room_for(address, size) ? address : 0;
}

void Pool::map_chunks(CUdeviceptr address, std::size_t size) {
  for (CUdeviceptr chunk = chunk_at(address); chunk < address + size; chunk += pool_chunk_size) {
    if (chunks_.contains(chunk)) continue;
    const detail::HostMemory::Handle pages{
        pages_.fd, pages_.offset + static_cast<off_t>(chunk - begin_), pool_chunk_size};
    const auto memory =
        std::make_shared<PhysicalMemory>(device_, pages, PhysicalMemory::Cost::its_size);
    if (device_ == on_host) memory->mark_unrestorable();
    address_space().map_for_driver(chunk, memory);
    for (const auto& [device, access] : access_) {
      address_space().set_access(chunk, pool_chunk_size, device, access);
    }
    chunks_.insert(chunk);
    reserved.set(reserved.current + pool_chunk_size);
  }
}

/// Makes the stream wait for the frees in a range, and forgets them there.
void Pool::take_over_pending_frees(CUdeviceptr address, std::size_t size, Stream& stream) {
  const CUdeviceptr end = address + size;
  auto next = find_containing(pending_, address);
  if (next == pending_.end()) next = pending_.lower_bound(address);
  while (next != pending_.end() && next->first < end) {
    const auto [start, pending] = *next;
    next = pending_.erase(next);
    if (!may_reuse(pending, stream)) make_wait(stream, pending.done);
    if (start < address) pending_[start] = {address - start, pending.done};
    if (start + pending.size > end) pending_[end] = {start + pending.size - end, pending.done};
  }
}

}  // namespace vmm::cuda_stand_in
