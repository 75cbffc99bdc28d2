#pragma once

#include <sys/types.h>

namespace vmm::detail {

/// Physical memory of `Host`: a part of a file in memory.
struct HostHandle {
  int fd = -1;
  off_t offset = 0;
  off_t size = 0;
  void* anonymous = nullptr;  ///< For memory with no file: a mapping that keeps its pages.
  bool is_offloaded = false;  ///< It was created at `Location::host`.
};

}  // namespace vmm::detail
