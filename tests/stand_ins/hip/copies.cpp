// Copies and fills. As in the real runtime, a range is checked only against the end of its
// reservation. A hole or a missing right is found when the work runs, and is a fault.

#include <cstring>
#include <stdexcept>

#include "stand_ins/hip/plain_memory.hpp"
#include "stand_ins/hip/streams.hpp"

namespace vmm::stand_in {
namespace {

/// Returns whether the runtime knows the memory, which it does not for pageable host memory.
bool check_bounds(const void* address, std::size_t size) {
  require(address != nullptr);
  if (mapping_around(address) != nullptr) {
    require(size <= room_in(*entry_around(reservations(), address), address));
    return true;
  }
  const auto* plain = entry_around(plain_memory(), address);
  require(plain == nullptr || size <= room_in(*plain, address));
  return plain != nullptr;
}

/// Runs on a stream, and throws where `device` would fault.
void touch(int device, const void* address, std::size_t size, Access needed) {
  const std::lock_guard lock{immortal<std::mutex>()};
  if (entry_around(reservations(), address) == nullptr) return;
  for (std::size_t done = 0; done < size;) {
    const std::byte* at = static_cast<const std::byte*>(address) + done;
    const auto* mapping = mapping_around(at);
    if (mapping == nullptr ||
        mapping->second.access.at(static_cast<std::size_t>(device)) < needed) {
      throw std::runtime_error{"no such access to " + detail::format_address(at)};
    }
    done += room_in(*mapping, at);
  }
}

}  // namespace

extern "C" {

hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t size, hipMemcpyKind /*kind*/,
                          hipStream_t stream) {
  return serve(__func__, [&](RuntimeLock&) {
    const auto queue = queue_of(stream);
    if (size == 0) return;
    for (const void* side : {static_cast<const void*>(to), from}) {
      if (!check_bounds(side, size) && entry_around(reservations(), side) != nullptr) {
        crash("nothing is mapped there, so it would be taken for host memory");
      }
    }
    submit(*queue, [=, device = queue->device] {
      touch(device, from, size, Access::read);
      touch(device, to, size, Access::read_write);
      std::memmove(to, from, size);
    });
  });
}

hipError_t hipMemsetAsync(void* to, int value, std::size_t size, hipStream_t stream) {
  return serve(__func__, [&](RuntimeLock&) {
    const auto queue = queue_of(stream);
    if (size == 0) return;
    require(check_bounds(to, size));
    submit(*queue, [=, device = queue->device] {
      touch(device, to, size, Access::read_write);
      std::memset(to, value, size);
    });
  });
}

hipError_t hipMemcpy(void* to, const void* from, std::size_t size, hipMemcpyKind kind) {
  const hipError_t result = hipMemcpyAsync(to, from, size, kind, nullptr);
  return result != hipSuccess ? result : hipStreamSynchronize(nullptr);
}

hipError_t hipMemset(void* to, int value, std::size_t size) {
  const hipError_t result = hipMemsetAsync(to, value, size, nullptr);
  return result != hipSuccess ? result : hipStreamSynchronize(nullptr);
}

}  // extern "C"
}  // namespace vmm::stand_in
