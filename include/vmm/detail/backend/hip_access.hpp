#pragma once

// What a HIP device may do at an address. These leave errors behind, so call them in a `Scope`.

#include <hip/hip_runtime_api.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// Every mapping that the library makes starts and ends at a multiple of this.
inline constexpr std::size_t hip_smallest_page = 2_MiB;

inline hipMemLocation hip_location(int device) {
  hipMemLocation location{};
  location.type = hipMemLocationTypeDevice;
  location.id = device;
  return location;
}

/// `hipMemLocationTypeHost`, which the runtime takes from 7.2. It is copied in as a number, since
/// before 7.1 the headers' enumeration has no such value.
inline hipMemLocation hip_host_location() {
  constexpr int host = 2;
  hipMemLocation location{};
  static_assert(sizeof location.type == sizeof host);
  std::memcpy(&location.type, &host, sizeof host);
  return location;
}

/// Empty unless `address` lies in a mapping. Safe on any address.
///
/// The runtime takes the address just past a mapping for part of it. No mapping ends at an odd
/// address, so this asks about the odd one of each pair of bytes.
inline std::optional<Access> hip_access_at(int device, const void* address) {
  const hipMemLocation location = hip_location(device);
  unsigned long long flags = 0;
  void* const odd = reinterpret_cast<void*>(address_of(address) | 1U);
  if (hipMemGetAccess(&flags, &location, odd) != hipSuccess) return {};
  return flags == hipMemAccessFlagsProtReadWrite ? Access::read_write
         : flags == hipMemAccessFlagsProtRead    ? Access::read
                                                 : Access::none;
}

/// False if a sandbox forbids asking.
inline bool faults_on_host(const void* address) {
  char byte = 0;
  const iovec to{&byte, 1};
  const iovec from{const_cast<void*>(address), 1};
  return ::process_vm_readv(::getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

/// Refuses a copy or fill that would fault, as CUDA does. HIP looks at neither rights nor holes,
/// and takes an unmapped address for host memory, so it would end the process.
inline void check_hip_access(int device, const void* pointer, std::size_t size, Access needed) {
  const auto refuse = [&] {
    fail(Cause::invalid_argument, format_size(size) + " at " + format_address(pointer) +
                                      " is not mapped " +
                                      (needed == Access::read ? "readable" : "writable"));
  };
  if (pointer == nullptr || size > largest_size) refuse();
  hipPointerAttribute_t memory{};
  const bool known = hipPointerGetAttributes(&memory, pointer) == hipSuccess &&
                     memory.type != hipMemoryTypeUnregistered;
  if (known ? memory.type != hipMemoryTypeDevice : !faults_on_host(pointer)) return;
  if (known && !hip_access_at(device, pointer)) return;  // From hipMalloc.

  const std::uintptr_t end = address_of(pointer) + size;
  for (std::uintptr_t at = address_of(pointer); at < end;
       at = round_up(at + 1, hip_smallest_page)) {
    if (hip_access_at(device, reinterpret_cast<void*>(at)).value_or(Access::none) < needed)
      refuse();
  }
}

}  // namespace vmm::detail
