/* The runtimes' calls that lead to an allocation, which come here when this library is preloaded.
 */

#include "preload.h"

int code_of(vmm_status status) {
  switch (status) {
    case VMM_OK: return success;
    case VMM_INVALID_ARGUMENT: return invalid_value;
    case VMM_OUT_OF_MEMORY: return out_of_memory;
    case VMM_UNAVAILABLE: return not_initialized;
    case VMM_INVALID_STATE: return illegal_state;
    default: return unknown;
  }
}

static int substitute(const struct Runtime* real, void** data, size_t size) {
  const int code = real->malloc(data, size);
  if (code == success) add_substitute(*data, size);
  return code;
}

static int allocate(const struct Runtime* real, void** data, size_t size) {
  if (real == NULL) return not_initialized;
  const struct Region* region = current_region();
  if (!region->inside || data == NULL || size == 0) return real->malloc(data, size);
  int device = 0;
  const int code = real->get_device(&device);
  if (code != success) return code;
  *data = NULL;
  struct Part* part = NULL;
  vmm_status status = find_part(region, device, &part);
  if (status != VMM_OK) return code_of(status);

  /* Code that knows nothing of regions must be able to go on while the process's tag is paused. It
   * may hold a lock that the pause needs, such as that of PyTorch's allocator, so it does not wait.
   */
  const bool may_be_plain = environment()->whole_process;
  if (may_be_plain && part->changes != 0) return substitute(real, data, size);
  status = library()->allocate(part->arena, size, part->name, data);
  return may_be_plain && status == VMM_INVALID_STATE ? substitute(real, data, size)
                                                     : code_of(status);
}

static int deallocate(const struct Runtime* real, void* data) {
  const struct Part* part = part_around(data);
  if (part != NULL) return code_of(library()->deallocate(part->arena, data));
  forget_substitute(data);
  return real != NULL ? real->free(data) : not_initialized;
}

/* NOLINTBEGIN(readability-identifier-naming) */
EXPORT int cudaMalloc(void** data, size_t size) { return allocate(runtime(cuda), data, size); }
EXPORT int cudaFree(void* data) { return deallocate(runtime(cuda), data); }
EXPORT int hipMalloc(void** data, size_t size) { return allocate(runtime(hip), data, size); }
EXPORT int hipFree(void* data) { return deallocate(runtime(hip), data); }

EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                            unsigned long long flags, void* result) {
  const struct Runtime* real = runtime(cuda);
  if (real == NULL || real->get_entry_point == NULL) return not_initialized;
  const int code = real->get_entry_point(name, function, version, flags, result);
  if (code == success && *function != NULL) {
    intercept_for_expandable_segments(__builtin_return_address(0), name, function);
  }
  return code;
}
/* NOLINTEND(readability-identifier-naming) */
