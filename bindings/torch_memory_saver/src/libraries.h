#pragma once

/* Finds libvmm and the vendor's runtime when they are first needed. The loader may be what called
 * this library, so no lock is held meanwhile: threads that race store the same addresses. */

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <vmm.h>

/* clang-format off */
#define FOR_EACH_VMM_FUNCTION(X)                                                                \
  X(process_arena) X(allocate) X(deallocate) X(find) X(update) X(set_access) X(set_properties)  \
  X(supported_properties) X(set_margin) X(get_margin) X(pause) X(resume) X(is_paused)           \
  X(drop_backups) X(view_retained_backup) X(group_create) X(group_destroy) X(group_pause)       \
  X(group_resume) X(growable_create) X(growable_destroy) X(growable_describe)                   \
  X(growable_commit) X(growable_decommit) X(check_version)
/* clang-format on */

/* Filled in by `load_libvmm`. */
static struct {
#define DECLARE(name) _Atomic(__typeof__(vmm_##name)*) name; /* NOLINT(bugprone-macro-paren*) */
  FOR_EACH_VMM_FUNCTION(DECLARE)
} libvmm;

static const char* file_name_of(const char* path) {
  const char* slash = strrchr(path, '/');
  return slash != NULL ? slash + 1 : path;
}

/* The copy that the process has loaded, or the one that is installed beside this file, or any. */
static void* open_libvmm(void) {
  void* handle = dlopen("libvmm.so.0", RTLD_NOW | RTLD_NOLOAD);
  Dl_info self;
  if (handle == NULL && dladdr((void*)open_libvmm, &self) != 0) {
    const int folder_length = (int)(file_name_of(self.dli_fname) - self.dli_fname);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*svmm/libvmm.so", folder_length, self.dli_fname);
    handle = dlopen(path, RTLD_NOW);
  }
  return handle != NULL ? handle : dlopen("libvmm.so.0", RTLD_NOW);
}

/* False if there is none, or it is of another release. */
static bool load_libvmm(void) {
  static atomic_bool is_loaded;
  if (is_loaded) return true;
  void* handle = open_libvmm();
  bool has_all = handle != NULL;
#define LOOK_UP(name) has_all = has_all && (libvmm.name = dlsym(handle, "vmm_" #name)) != NULL;
  FOR_EACH_VMM_FUNCTION(LOOK_UP)
  if (has_all && libvmm.check_version(VMM_HEADER_VERSION) == VMM_OK) is_loaded = true;
  return is_loaded;
}

struct Runtime {
  const char *file, *malloc_name, *free_name, *get_device_name;
  /* Filled in by `load_runtime`. */
  int (*_Atomic malloc)(void** data, size_t size);
  int (*_Atomic free)(void* data);
  int (*_Atomic get_device)(int* device);
  /* Null before CUDA 12.5, and not used with HIP. */
  int (*_Atomic get_entry_point)(const char* name, void** function, unsigned version,
                                 unsigned long long flags, void* result);
  atomic_bool is_loaded;
};

static struct Runtime cuda = {.file = "libcudart", "cudaMalloc", "cudaFree", "cudaGetDevice"};
static struct Runtime hip = {.file = "libamdhip64", "hipMalloc", "hipFree", "hipGetDevice"};

/* `name` is the start of a file's name. On a match it is replaced by the object's path. */
static int find_loaded_object(struct dl_phdr_info* object, size_t size, void* name) {
  (void)size;
  if (strncmp(file_name_of(object->dlpi_name), name, strlen(name)) != 0) return 0;
  snprintf(name, PATH_MAX, "%s", object->dlpi_name);
  return 1;
}

/* False until the process has loaded that runtime. */
static bool load_runtime(struct Runtime* runtime) {
  if (runtime->is_loaded) return true;
  void* handle = RTLD_NEXT;
  if (dlsym(handle, runtime->get_device_name) == NULL) { /* It, or this library, is local. */
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", runtime->file);
    if (dl_iterate_phdr(find_loaded_object, path) == 0) return false;
    handle = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (handle == NULL) return false;
  }
  runtime->malloc = dlsym(handle, runtime->malloc_name);
  runtime->free = dlsym(handle, runtime->free_name);
  runtime->get_device = dlsym(handle, runtime->get_device_name);
  if (runtime == &cuda)
    runtime->get_entry_point = dlsym(handle, "cudaGetDriverEntryPointByVersion");
  runtime->is_loaded = runtime->malloc && runtime->free && runtime->get_device;
  return runtime->is_loaded;
}

/* The CUDA driver and both runtimes agree on these codes. */
enum {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  illegal_state = 401,
  not_supported = 801,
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
