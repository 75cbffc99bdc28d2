#pragma once

#include <cstddef>
#include <functional>

#include "vmm/kernels.hpp"
#include "vmm/quota.hpp"
#include "vmm/size.hpp"

namespace vmm {

/// Opens and closes a profiler's nested ranges: see <vmm/interop/nvtx.hpp>. Neither may throw.
struct Tracer {
  std::function<void(const char* name)> begin = {};
  std::function<void()> end = {};
};

struct ArenaOptions {
  // As in `AllocatorOptions`.
  Quota quota = {};
  std::size_t margin = 0;
  std::size_t max_cached_bytes = unlimited;

  /// `gpu_kernels()`, for the tag options that need them. `Host` has its own.
  Kernels kernels = {};
  /// The most host memory that backups and offloaded memory may take. A pause or an offload that
  /// needs more first takes the backups of resident tags, if those make up the shortfall.
  std::size_t max_host_bytes = unlimited;
  /// The threads that get host memory ready, and read files. Zero picks up to 14, by the number of
  /// cores.
  unsigned threads = 0;
  bool huge_pages = true;
  /// If free memory shows that HIP has kept what a pause gave back, free each address range and
  /// reserve it again. On ROCm 7.2 that is done in any case. Another thread's `mmap` can take a
  /// range in between, and then the tag cannot be resumed until it is vacant.
  bool renew_addresses = false;

  /// Told how many of the bytes to copy are done, on the thread that runs the call. If it throws,
  /// the call fails.
  std::function<void(std::size_t done, std::size_t total)> on_progress = {};
  Tracer tracer = {};
};

}  // namespace vmm
