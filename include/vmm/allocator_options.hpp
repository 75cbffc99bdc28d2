#pragma once

#include <cstddef>

#include "vmm/quota.hpp"
#include "vmm/size.hpp"

namespace vmm {

struct AllocatorOptions {
  Quota quota = {};
  /// Device memory to leave free for others.
  std::size_t margin = 0;
  /// Above this, each free gives back the whole pages that streams are done with.
  std::size_t max_cached_bytes = unlimited;
};

/// For one call of `allocate_with`.
struct AllocateOptions {
  /// So much of the buffer's end starts offloaded, in whole chunks. `unlimited` means all of it.
  std::size_t offloaded_bytes = 0;
  /// The unit in which the buffer is offloaded and released: a multiple of the device's
  /// granularity. Zero picks up to 256 MiB. Smaller chunks take the driver longer.
  std::size_t chunk_size = 0;
};

struct GrowableOptions {
  /// A multiple of the device's granularity, which is the default. Larger pages are much quicker to
  /// commit and to pause.
  std::size_t page_size = 0;
};

}  // namespace vmm
