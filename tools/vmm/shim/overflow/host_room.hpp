#pragma once

// What happens when the host lacks the memory for the overflow.

#include <atomic>
#include <cstddef>

#include "shim/cuda_device.hpp"

namespace vmm::run {

/// For the status of this thread's last call of libvmm.
inline bool is_host_shortage(vmm_status status) {
  return status == VMM_OUT_OF_MEMORY && LIBVMM(vmm_last_error)()->resource == VMM_RESOURCE_HOST;
}

/// Makes a call of libvmm that takes host memory for the overflow. Retained backups give way to it.
template <class Call>
[[nodiscard]] vmm_status with_host_room(const Device& device, Call call) {
  const vmm_status status = call();
  if (!is_host_shortage(status)) return status;
  device.drop_cached_host_memory();
  return call();
}

/// For a call of libvmm that takes host memory for the overflow, and `bytes` of a device. The
/// program has been told that the memory is there, so the user is told why it is not.
inline void check_offloading(vmm_status status, const Device& device, std::size_t bytes) {
  static std::atomic<bool> has_warned = false;
  const vmm_error& error = *LIBVMM(vmm_last_error)();
  const bool is_refused = status == VMM_UNAVAILABLE || is_host_shortage(status);
  if (!is_refused) return check(status, device.ordinal(), bytes);
  if (!has_warned.exchange(true)) warn(settings().name + " cannot overflow: " + error.message);
  throw Failure{CUDA_ERROR_OUT_OF_MEMORY, error.message};
}

}  // namespace vmm::run
