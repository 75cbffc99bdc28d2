#pragma once

// How much of new memory goes on its device, and how much in the overflow.

#include <algorithm>
#include <bit>
#include <cstddef>

#include "common/free_memory.hpp"
#include "common/listing_cache.hpp"
#include "shim/cuda_device.hpp"

namespace vmm::run {

/// With an overflow, a large allocation is made of chunks of this size, which move one by one. A
/// KV cache is in use at hundreds of places, and each of them keeps a whole chunk on the device.
inline std::size_t movable_chunk_size(const Device& device) noexcept {
  const std::size_t page = device.page_size();
  return std::clamp(std::bit_floor(device.total_bytes() / 2048), 2 * page, 16 * page);
}

/// What a program with an overflow leaves free, for the driver's own needs.
inline std::size_t headroom_of(const Device& device) noexcept {
  return std::min(device.total_bytes() / 32, std::size_t{512} << 20U);
}

/// What would be free if the other programs had given all that they can.
inline std::size_t attainable_on(const Device& device) {
  const MemoryFigures real{device.free_bytes(), device.total_bytes()};
  return real.with_turns(*ListingCache::current(), device.status().uuid).free;
}

/// How much more the program can have on the device itself, if it leaves `kept` bytes free.
inline std::size_t room_on(const Device& device, std::size_t kept) {
  return std::min(excess(attainable_on(device), kept), device.limit().left());
}

/// How much of the end of a new allocation goes to the host: what would not fit even if the other
/// programs gave their memory. The rest is a multiple of `chunk_size`, or else all of it.
inline std::size_t bytes_to_offload(Device& device, std::size_t size, std::size_t chunk_size) {
  if (device.overflow().bytes() == 0 || device.page_size() == 0) return 0;
  // Only an arena can offload, and PyTorch makes its first handles before it has a context.
  if (device.open_arena_and_context() == nullptr) return 0;
  const std::size_t fitting = room_on(device, size > device.page_size() ? headroom_of(device) : 0);
  if (size <= fitting) return 0;
  const std::size_t least_on_device = round_up(excess(size, device.overflow().left()), chunk_size);
  return excess(size, std::max(fitting - fitting % chunk_size, least_on_device));
}

/// Throws as an allocation of `size` would now, before the first of its many parts is taken.
/// Returns how much of it would be on the device.
inline std::size_t check_room_for(Device& device, std::size_t size) {
  const std::size_t bytes = size - bytes_to_offload(device, size, device.page_size());
  device.limit().charge(bytes);
  device.limit().uncharge(bytes);
  const std::size_t most = device.arena() != nullptr ? device.free_bytes() : device.total_bytes();
  if (bytes > most) throw Shortage{device.ordinal(), bytes};
  return bytes;
}

}  // namespace vmm::run
