/* The allocation calls: the runtimes' own when this library is preloaded, and PyTorch's hooks. */

#include "preload.h"

/* CUDA and HIP agree on these. */
enum {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  illegal_state = 401,
  unknown = 999
};

static int code_of(vmm_status status) {
  switch (status) {
    case VMM_OK: return success;
    case VMM_INVALID_ARGUMENT: return invalid_value;
    case VMM_OUT_OF_MEMORY: return out_of_memory;
    case VMM_UNAVAILABLE: return not_initialized;
    case VMM_INVALID_STATE: return illegal_state;
    default: return unknown;
  }
}

static int allocate(const struct Runtime* real, void** data, size_t size) {
  if (real == NULL) return not_initialized;
  const struct Region region = current_region();
  if (!region.inside || data == NULL || size == 0) return real->malloc(data, size);
  int device = 0;
  const int code = real->get_device(&device);
  if (code != success) return code;
  *data = NULL;
  const vmm_status status = allocate_in(region, device, size, data);
  /* Code that knows nothing of regions must be able to go on while the process's tag is paused. */
  if (status == VMM_INVALID_STATE && is_whole_process()) return real->malloc(data, size);
  return code_of(status);
}

static int deallocate(const struct Runtime* real, void* data) {
  vmm_arena* arena = owner_of(data);
  if (arena != NULL) return code_of(library()->deallocate(arena, data));
  return real != NULL ? real->free(data) : not_initialized;
}

/* NOLINTBEGIN(readability-identifier-naming) */
EXPORT int cudaMalloc(void** data, size_t size) { return allocate(runtime(cuda), data, size); }
EXPORT int cudaFree(void* data) { return deallocate(runtime(cuda), data); }
EXPORT int hipMalloc(void** data, size_t size) { return allocate(runtime(hip), data, size); }
EXPORT int hipFree(void* data) { return deallocate(runtime(hip), data); }
/* NOLINTEND(readability-identifier-naming) */

static const struct Runtime* any_runtime(void) {
  return runtime(cuda) != NULL ? runtime(cuda) : runtime(hip);
}

EXPORT void* tms_vmm_torch_malloc(size_t size, int device, void* stream) {
  (void)stream;
  void* data = NULL;
  const struct Region region = current_region();
  if (!region.inside) return allocate(any_runtime(), &data, size) == success ? data : NULL;
  const vmm_status status = allocate_in(region, device, size, &data);
  if (status != VMM_OK && status != VMM_OUT_OF_MEMORY && library() != NULL) {
    library()->throw_last_error();
  }
  return data;
}

EXPORT void tms_vmm_torch_free(void* data, size_t size, int device, void* stream) {
  (void)size, (void)device, (void)stream;
  deallocate(any_runtime(), data);
}
