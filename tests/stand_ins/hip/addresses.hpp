#pragma once

// Reservations and their mappings. All of this is called under the runtime's lock.

#include <array>
#include <cstddef>
#include <iterator>
#include <map>
#include <memory>

#include "stand_ins/hip/handles.hpp"

namespace vmm::stand_in {

/// Ranges by their first address. A `T` has a `size`.
template <class T>
using RangeMap = std::map<std::byte*, T, std::less<>>;

/// The entry whose range has `address` in it, or null.
template <class T>
typename RangeMap<T>::value_type* entry_around(RangeMap<T>& ranges, const void* address) {
  const auto after = ranges.upper_bound(static_cast<const std::byte*>(address));
  if (after == ranges.begin()) return nullptr;
  auto& entry = *std::prev(after);
  const std::size_t offset = detail::address_of(address) - detail::address_of(entry.first);
  return offset < entry.second.size ? &entry : nullptr;
}

/// The bytes from `address` to the end of the entry around it.
template <class Entry>
std::size_t room_in(const Entry& entry, const void* address) {
  return entry.second.size - (detail::address_of(address) - detail::address_of(entry.first));
}

struct Mapped {
  std::size_t size = 0;
  std::shared_ptr<Physical> memory;
  std::array<Access, device_count> access = {};
};

struct Reserved {
  std::size_t size = 0;
  RangeMap<Mapped> mappings = {};
  /// Unmapped memory that the CPU mapping at that address keeps alive.
  std::multimap<std::byte*, std::shared_ptr<DeviceCharge>> hoard = {};
};

inline RangeMap<Reserved>& reservations() { return immortal<RangeMap<Reserved>>(); }

/// Returns the hoarded memory whose CPU mapping the program has replaced.
void return_unreferenced_memory();

/// Null where nothing is mapped.
RangeMap<Mapped>::value_type* mapping_around(const void* address);

}  // namespace vmm::stand_in
