#pragma once

// Questions about addresses, for the process's arenas. None of them opens an arena, or waits.

#include <vmm.h>

namespace vmm::torch {

/// Null for memory that is in no tag. The text lasts as long as the process.
inline const char* tag_around(int device, const void* pointer) {
  vmm_buffer_info info{};
  info.struct_size = sizeof info;
  if (const vmm_arena* arena = vmm_process_arena_if_open(device)) vmm_find(arena, pointer, &info);
  return info.tag;
}

inline bool is_writable(int device, const void* pointer) {
  bool writable = true;
  if (const vmm_arena* arena = vmm_process_arena_if_open(device)) {
    vmm_is_writable(arena, pointer, &writable);
  }
  return writable;
}

}  // namespace vmm::torch
