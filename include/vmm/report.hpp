#pragma once

#include <cstddef>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// What a pause, a resume, a swap or an offload did. The bytes come from the library's own records.
struct Report {
  std::size_t released_bytes = 0;  ///< Device memory given back.
  std::size_t restored_bytes = 0;  ///< Device memory taken.
  std::size_t kept_bytes = 0;      ///< Contents that were preserved, whether copied or not.
  std::size_t saved_bytes = 0;     ///< Copied from the device, as stored.
  std::size_t loaded_bytes = 0;    ///< Copied to the device, as stored.
  /// The part of `released_bytes` that the driver seems to have kept, by its figure for free
  /// memory. See `ArenaOptions::renew_addresses`.
  std::size_t hoarded_bytes = 0;
  std::size_t offloaded_bytes = 0;  ///< Host memory taken in place of device memory.

  // Where the thread that ran the call spent its time. Copies also run during other phases.
  double wait_seconds = 0;  ///< For hooks, and for work on the device.
  double scan_seconds = 0;  ///< Finding what to keep, what changed and how well it packs.
  double pin_seconds = 0;   ///< Getting host memory and disk space.
  double copy_seconds = 0;
  double map_seconds = 0;  ///< Taking and giving back device memory.
  double total_seconds = 0;
};

}  // namespace vmm
