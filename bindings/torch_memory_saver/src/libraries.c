/* Finds libvmm.so and the vendor's runtime when they are first needed. */

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "preload.h"

static void* open_library(void) {
  void* handle = dlopen("libvmm.so.0", RTLD_NOW | RTLD_NOLOAD); /* Python's, if it came first. */
  Dl_info self;
  if (handle == NULL && dladdr((void*)open_library, &self) != 0) {
    const char* slash = strrchr(self.dli_fname, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*svmm/libvmm.so",
             slash != NULL ? (int)(slash + 1 - self.dli_fname) : 0, self.dli_fname);
    handle = dlopen(path, RTLD_NOW);
  }
  return handle != NULL ? handle : dlopen("libvmm.so.0", RTLD_NOW);
}

/* Threads race to fill each table, and hold no lock: the loader may be what called us. */
static const void* publish(_Atomic(void*)* slot, const void* table, size_t size) {
  void* copy = malloc(size);
  void* earlier = NULL;
  if (copy == NULL) return NULL;
  memcpy(copy, table, size);
  if (atomic_compare_exchange_strong(slot, &earlier, copy)) return copy;
  free(copy);
  return earlier;
}

const struct Library* library(void) {
  static _Atomic(void*) known;
  if (known != NULL) return known;
  void* handle = open_library();
  if (handle == NULL) return NULL;
  struct Library found;
#define X(name)                             \
  found.name = dlsym(handle, "vmm_" #name); \
  if (found.name == NULL) return NULL
  VMM_FUNCTIONS(X);
#undef X
  return publish(&known, &found, sizeof found);
}

static const struct Names {
  const char *file, *malloc, *free, *get_device;
} vendors[] = {[cuda] = {"libcudart", "cudaMalloc", "cudaFree", "cudaGetDevice"},
               [hip] = {"libamdhip64", "hipMalloc", "hipFree", "hipGetDevice"}};

struct Search {
  const char* file;
  char path[PATH_MAX];
};

static int match_file(struct dl_phdr_info* object, size_t size, void* context) {
  (void)size;
  struct Search* search = context;
  const char* slash = strrchr(object->dlpi_name, '/');
  const char* name = slash != NULL ? slash + 1 : object->dlpi_name;
  if (strncmp(name, search->file, strlen(search->file)) != 0) return 0;
  snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
  return 1;
}

const struct Runtime* runtime(enum Vendor vendor) {
  static _Atomic(void*) known[2];
  if (known[vendor] != NULL) return known[vendor];
  const struct Names* names = &vendors[vendor];
  void* handle = RTLD_NEXT;
  if (dlsym(handle, names->get_device) == NULL) { /* It, or this library, was loaded locally. */
    struct Search search = {.file = names->file};
    if (dl_iterate_phdr(match_file, &search) == 0) return NULL;
    handle = dlopen(search.path, RTLD_NOW | RTLD_NOLOAD);
    if (handle == NULL) return NULL;
  }
  const struct Runtime found = {
      dlsym(handle, names->malloc), dlsym(handle, names->free), dlsym(handle, names->get_device),
      vendor == cuda ? dlsym(handle, "cudaGetDriverEntryPointByVersion") : NULL};
  if (found.malloc == NULL || found.free == NULL || found.get_device == NULL) return NULL;
  return publish(&known[vendor], &found, sizeof found);
}
