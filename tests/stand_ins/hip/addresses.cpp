// Reserving, mapping and granting access.

#include "stand_ins/hip/addresses.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <span>

#include "stand_ins/hip/streams.hpp"

namespace vmm::stand_in {
namespace {

detail::HostMemory& host_memory() { return immortal<detail::HostMemory>(); }

/// Adjacent mappings from exactly `address` on, up to the one that has the last byte of the range.
struct Run {
  std::vector<RangeMap<Mapped>::value_type*> mappings;
  std::size_t size = 0;  ///< Less than was asked for if there is a hole.
};

Run run_at(void* address, std::size_t size) {
  Run run;
  auto* reservation = entry_around(reservations(), address);
  while (reservation != nullptr && run.size < size) {
    const auto next =
        reservation->second.mappings.find(static_cast<std::byte*>(address) + run.size);
    if (next == reservation->second.mappings.end()) break;
    run.mappings.push_back(&*next);
    run.size += next->second.size;
  }
  return run;
}

/// The faulty check: it adds up sizes from the reservation's first mapping, and not from `address`.
bool adds_up_from_the_start(void* address, std::size_t size) {
  std::size_t sum = 0;
  for (const auto& entry : entry_around(reservations(), address)->second.mappings) {
    if (sum < size) sum += entry.second.size;
  }
  return sum == size;
}

bool try_map(std::byte* address, std::size_t size, const std::shared_ptr<Physical>& memory) {
  auto* reservation = entry_around(reservations(), address);
  if (is_doomed(controls().failing_map) || reservation == nullptr) return false;
  if (size > room_in(*reservation, address)) {
    if (!profile().reports_failed_map) crash("the range runs past the end of its reservation");
    return false;
  }
  RangeMap<Mapped>& mappings = reservation->second.mappings;
  if (mapping_around(address) != nullptr ||
      mappings.lower_bound(address) != mappings.lower_bound(address + size) ||
      (detail::address_of(address) | size) % small_page != 0 ||
      size > static_cast<std::size_t>(memory->pages.size)) {
    return false;
  }
  host_memory().map(address, size, memory->pages);
  mappings.emplace(address, Mapped{size, memory});
  return true;
}

/// Leaves an inaccessible mapping that is shared, as one of the device's file would be.
void hoard(Reserved& reserved, std::byte* address, const Mapped& mapped) {
  constexpr int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (::mmap(address, mapped.size, PROT_NONE, flags, -1, 0) == MAP_FAILED) crash("mmap failed");
  reserved.hoard.emplace(address, mapped.memory->charge);
}

/// The work that an unmap waits for.
std::vector<Point> work_before_unmap(void* address) {
  if (profile().maps_on_null_stream) return ends_of(this_thread().device, Streams::blocking);
  const auto* mapping = mapping_around(address);
  std::vector<Point> points;
  for (int device = 0; mapping != nullptr && device < device_count; ++device) {
    if (device == mapping->second.memory->device ||
        mapping->second.access.at(static_cast<std::size_t>(device)) != Access::none) {
      for (const Point& end : ends_of(device, Streams::all)) points.push_back(end);
    }
  }
  return points;
}

void grant(const Run& run, const hipMemAccessDesc& rights) {
  const int device = rights.location.id;
  require(rights.location.type == hipMemLocationTypeDevice && is_device(device));
  require(rights.flags == hipMemAccessFlagsProtNone || rights.flags == hipMemAccessFlagsProtRead ||
          rights.flags == hipMemAccessFlagsProtReadWrite);
  for (auto* entry : run.mappings) {
    Mapped& mapped = entry->second;
    require(mapped.memory->is_on_host || device == mapped.memory->device ||
            are_peers(device, mapped.memory->device));
    mapped.access.at(static_cast<std::size_t>(device)) =
        rights.flags == hipMemAccessFlagsProtReadWrite ? Access::read_write
        : rights.flags == hipMemAccessFlagsProtRead    ? Access::read
                                                       : Access::none;
    // Host functions play the kernels of all devices, so the pages allow what any device may do.
    host_memory().set_access(entry->first, mapped.size, std::ranges::max(mapped.access));
  }
}

}  // namespace

RangeMap<Mapped>::value_type* mapping_around(const void* address) {
  auto* reservation = entry_around(reservations(), address);
  return reservation != nullptr ? entry_around(reservation->second.mappings, address) : nullptr;
}

void return_unreferenced_memory() {
  if (controls().hoards_until_freed) return;
  for (auto& [address, reserved] : reservations()) {
    // Only a private, anonymous mapping takes this advice.
    std::erase_if(reserved.hoard, [](const auto& entry) {
      return ::madvise(entry.first, small_page, MADV_FREE) == 0;
    });
  }
}

extern "C" {

hipError_t hipMemAddressReserve(void** address, std::size_t size, std::size_t alignment, void* hint,
                                unsigned long long flags) {
  return serve(__func__, [&](RuntimeLock&) {
    require(address != nullptr && flags == 0);
    require(
        size != 0 && size % small_page == 0 && (alignment == 0 || std::has_single_bit(alignment)),
        profile().checks_ranges ? hipErrorInvalidValue : hipErrorOutOfMemory);
    require(size <= detail::largest_size, hipErrorOutOfMemory);
    std::byte* got = host_memory().reserve(size, static_cast<std::byte*>(hint));
    reservations().emplace(got, Reserved{size});
    *address = got;
  });
}

hipError_t hipMemAddressFree(void* address, std::size_t size) {
  return serve(__func__, [&](RuntimeLock& lock) {
    require(address != nullptr && size != 0);
    const auto found = reservations().find(static_cast<std::byte*>(address));
    if (found == reservations().end()) {
      require(!profile().survives_unknown_reservation);
      crash("no reservation starts there");
    }
    if (!found->second.mappings.empty()) crash("the range is mapped, and would be forgotten");
    require(!is_doomed(controls().failing_address_free), hipErrorUnknown);
    const std::size_t whole = found->second.size;
    host_memory().unreserve(found->first, whole);
    reservations().erase(found);
    ++controls().address_frees;
    lock.unlock();
    if (const auto hook = controls().after_address_free.load()) hook(address, whole);
  });
}

hipError_t hipMemMap(void* address, std::size_t size, std::size_t offset,
                     hipMemGenericAllocationHandle_t handle, unsigned long long flags) {
  return serve(__func__, [&](RuntimeLock& lock) {
    require(address != nullptr && size != 0 && offset == 0 && flags == 0);
    return_unreferenced_memory();
    const auto memory = physical_of(handle);
    if (profile().maps_on_null_stream) await(ends_of(memory->device, Streams::blocking), lock);
    const bool mapped = try_map(static_cast<std::byte*>(address), size, memory);
    require(mapped || !profile().reports_failed_map, hipErrorOutOfMemory);
  });
}

hipError_t hipMemUnmap(void* address, std::size_t size) {
  return serve(__func__, [&](RuntimeLock& lock) {
    require(address != nullptr && size != 0);
    await(work_before_unmap(address), lock);
    const Run run = run_at(address, size);
    if (!profile().checks_ranges) {
      if (run.mappings.empty()) crash("nothing is mapped there");
      if (run.mappings.size() > 1 || run.size != size) crash("the range is not one whole mapping");
    }
    require(run.size == size);
    Reserved& reserved = entry_around(reservations(), address)->second;
    for (auto* entry : run.mappings) {
      std::byte* const start = entry->first;
      host_memory().unmap(start, entry->second.size);
      if (profile().hoards_reserved) hoard(reserved, start, entry->second);
      reserved.mappings.erase(start);
    }
  });
}

hipError_t hipMemSetAccess(void* address, std::size_t size, const hipMemAccessDesc* rights,
                           std::size_t count) {
  return serve(__func__, [&](RuntimeLock&) {
    require(address != nullptr && size != 0 && rights != nullptr && count != 0);
    const Run run = run_at(address, size);
    require(profile().checks_ranges ? run.size == size : run.size >= size);
    require(!profile().miscounts_access || adds_up_from_the_start(address, size));
    for (const hipMemAccessDesc& each : std::span{rights, count}) grant(run, each);
  });
}

hipError_t hipMemGetAccess(unsigned long long* flags, const hipMemLocation* location,
                           void* address) {
  return serve(__func__, [&](RuntimeLock&) {
    const auto* mapping = mapping_around(address);
    // The runtime's test of the range includes its end.
    if (mapping == nullptr && address != nullptr) {
      mapping = mapping_around(static_cast<std::byte*>(address) - 1);
    }
    require(flags != nullptr && location != nullptr && mapping != nullptr &&
            location->type == hipMemLocationTypeDevice && is_device(location->id));
    const Access access = mapping->second.access.at(static_cast<std::size_t>(location->id));
    *flags = access == Access::read_write ? hipMemAccessFlagsProtReadWrite
             : access == Access::read     ? hipMemAccessFlagsProtRead
                                          : hipMemAccessFlagsProtNone;
  });
}

}  // extern "C"
}  // namespace vmm::stand_in
