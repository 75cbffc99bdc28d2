#pragma once

/* What becomes of the runtime's calls that allocate and free. */

#include "parts.h"
#include "ranges.h"

/* The plain memory that a whole process was given while its tag was paused. PyTorch caches it
 * beside pausable memory, and has to be kept from using it for later tensors. */
static struct Ranges substitutes = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static int allocate_substitute(const struct Runtime* runtime, void** data, size_t size) {
  const int code = runtime->malloc(data, size);
  struct Range* range = code == success ? malloc(sizeof *range) : NULL;
  if (range == NULL) return code;
  *range = (struct Range){(uintptr_t)*data, (uintptr_t)*data + size};
  if (!add_range(&substitutes, range)) free(range);
  return success;
}

static int allocate(struct Runtime* runtime, void** data, size_t size) {
  if (!load_runtime(runtime)) return not_initialized;
  const struct Region* region = thread_region();
  if (!region->is_inside || data == NULL || size == 0) return runtime->malloc(data, size);
  int device = 0;
  const int code = runtime->get_device(&device);
  if (code != success) return code;
  *data = NULL;
  struct Part* part = NULL;
  vmm_status status = find_part(region, device, &part);
  if (status != VMM_OK) return code_of(status);
  if (!is_whole_process()) return code_of(libvmm.allocate(part->arena, size, part->name, data));

  /* Code that knows nothing of regions must be able to go on while the process's tag is paused. It
   * may hold a lock that the pause needs, such as that of PyTorch's allocator, so it cannot wait.
   */
  if (part->changes != 0) return allocate_substitute(runtime, data, size);
  status = libvmm.allocate(part->arena, size, part->name, data);
  return status == VMM_INVALID_STATE ? allocate_substitute(runtime, data, size) : code_of(status);
}

static int deallocate(struct Runtime* runtime, void* data) {
  const bool has_runtime = load_runtime(runtime);
  const struct Part* part = part_around(data);
  if (part != NULL) return code_of(libvmm.deallocate(part->arena, data));
  struct Range* substitute = range_around(&substitutes, data);
  if (substitute != NULL) remove_range(&substitutes, substitute);
  free(substitute);
  return has_runtime ? runtime->free(data) : not_initialized;
}
