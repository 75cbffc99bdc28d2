#pragma once

// Without dma-buf, a network card's driver pins GPU memory by its address, through a kernel module.
// No call of CUDA need show that.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

namespace vmm::run {

inline bool has_peer_memory_module() {
  for (const char* path :
       {"/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem", "/sys/module/efa_nv_peermem"}) {
    if (::access(path, F_OK) == 0) return true;
  }
  return false;
}

/// The queues of every RDMA connection are pinned host memory.
inline bool has_pinned_for_a_device() {
  std::ifstream status{"/proc/self/status"};
  unsigned long kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kib;
  }
  return kib != 0;
}

/// Whether this process uses GDRCopy, or RDMA with such a module.
inline bool may_have_registered_gpu_memory() {
  const bool may_use_verbs = has_peer_memory_module() && has_pinned_for_a_device();
  std::error_code error;
  for (std::filesystem::directory_iterator entry{"/proc/self/fd", error}, end;
       !error && entry != end; entry.increment(error)) {
    std::error_code closed_meanwhile;
    const std::string name = read_symlink(entry->path(), closed_meanwhile).filename();
    if (name == "gdrdrv" || (may_use_verbs && name.starts_with("uverbs"))) return true;
  }
  return false;
}

}  // namespace vmm::run
