#pragma once

#include <atomic>
#include <cstddef>

namespace vmm::stand_in {

/// What a test can make the stand-in do, beyond HIP's own interface.
struct Controls {
  /// The `hipMemMap` that many calls from now fails, in the way of the profile. Zero for none.
  std::atomic<int> failing_map{0};
  /// The same for `hipHostRegister`, which then finds no memory to pin.
  std::atomic<int> failing_registration{0};
  /// Runs as `hipMemAddressFree` returns, where another thread's `mmap` could.
  std::atomic<void (*)(void* address, std::size_t size)> after_address_free{nullptr};
  /// Hoarded memory is returned only with its addresses, and not when its CPU mapping is replaced.
  std::atomic<bool> hoards_until_freed{false};
  /// The `hipMemAddressFree` that many calls from now fails, and has no effect. Zero for none.
  std::atomic<int> failing_address_free{0};
  /// The calls of `hipMemAddressFree` so far.
  std::atomic<int> address_frees{0};
};

/// The stand-in exports its `Controls` under this name.
inline constexpr const char* controls_symbol = "vmm_hip_stand_in_controls";

/// The variable that chooses the ROCm version to behave like, such as "7.2".
inline constexpr const char* profile_variable = "VMM_HIP_STAND_IN";

/// Devices 0 and 1 are peers, and device 2 reaches no other.
inline constexpr int device_count = 3;
/// Memory is sparse: only what is written costs the host anything.
inline constexpr std::size_t device_bytes = std::size_t{192} << 30U;

}  // namespace vmm::stand_in
