/* PyTorch's expandable segments, in a whole process. Each is a growable buffer of the process's
 * tag, and mapping a page commits it. Other callers of these driver functions get the real ones. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "preload.h"

typedef unsigned long long Handle;
typedef unsigned long long Flags;

struct AccessDescription { /* The layout of `CUmemAccessDesc`. */
  int location_type, device, flags;
};

/* PyTorch looks all of them up before it calls any. */
static struct Driver {
  int (*reserve)(char** data, size_t size, size_t alignment, char* hint, Flags flags);
  int (*free)(char* data, size_t size);
  int (*create)(Handle* handle, size_t size, const void* properties, Flags flags);
  int (*release)(Handle handle);
  int (*map)(char* data, size_t size, size_t offset, Handle handle, Flags flags);
  int (*unmap)(char* data, size_t size);
  int (*set_access)(char* data, size_t size, const struct AccessDescription* rights, size_t count);
  int (*export)(void* exported, Handle handle, int type, Flags flags);
} driver;

static bool is_in_pytorchs_allocator(const void* code) {
  Dl_info object;
  return dladdr(code, &object) != 0 && strstr(object.dli_fname, "libc10_cuda") != NULL;
}

/* Segments */

struct Segment {
  struct Segment* next;
  const struct Part* part;
  vmm_growable* buffer;
  char* data;
  size_t size;
  bool is_imported; /* Its pages are another process's, so the buffer gives only the addresses. */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(struct Segment*) segments;

/* Null for other addresses. PyTorch makes no two calls about one segment at once. */
static struct Segment* segment_around(const char* data) {
  pthread_mutex_lock(&mutex);
  struct Segment* segment = segments;
  while (segment != NULL && (uintptr_t)data - (uintptr_t)segment->data >= segment->size) {
    segment = segment->next;
  }
  pthread_mutex_unlock(&mutex);
  return segment;
}

/* The process's part on the current device. Null if there is none, or it cannot grow now. */
static struct Part* resident_part(void) {
  const struct Region region = initial_region();
  struct Part* part = NULL;
  int device = 0;
  const bool is_found =
      runtime(cuda)->get_device(&device) == success && find_part(&region, device, &part) == VMM_OK;
  return is_found && is_resident(part) ? part : NULL;
}

static int reserve(char** data, size_t size, size_t alignment, char* hint, Flags flags) {
  const struct Part* part =
      is_in_pytorchs_allocator(__builtin_return_address(0)) ? resident_part() : NULL;
  if (part == NULL) return driver.reserve(data, size, alignment, hint, flags);
  struct Segment* segment = calloc(1, sizeof *segment);
  if (segment == NULL) return out_of_memory;
  const vmm_status status =
      library()->growable_create(part->arena, size, 0, part->name, &segment->buffer);
  if (status != VMM_OK) {
    free(segment);
    return code_of(status);
  }
  vmm_growable_info info = {.struct_size = sizeof info};
  library()->growable_describe(segment->buffer, &info);
  segment->part = part;
  segment->data = *data = info.data;
  segment->size = size;
  pthread_mutex_lock(&mutex);
  segment->next = segments;
  segments = segment;
  pthread_mutex_unlock(&mutex);
  return success;
}

static int free_addresses(char* data, size_t size) {
  struct Segment* segment = segment_around(data);
  if (segment == NULL) return driver.free(data, size);
  pthread_mutex_lock(&mutex);
  if (segments == segment) segments = segment->next;
  for (struct Segment* each = segments; each != NULL; each = each->next) {
    if (each->next == segment) each->next = segment->next;
  }
  pthread_mutex_unlock(&mutex);
  library()->growable_destroy(segment->buffer);
  free(segment);
  return success;
}

/* Pages. PyTorch expects to run out of memory when it creates a handle, and not when it maps one.
 * So a page holds memory of the driver's until it is mapped, and then makes way for the buffer's.
 */

struct Page {
  Handle held;
  bool is_committed;
};

/* The driver's handles are addresses, which never have this bit. */
static const Handle page_bit = 1ULL << 63U;

/* Null for a handle of the driver's. */
static struct Page* page_of(Handle handle) {
  return (handle & page_bit) != 0 ? (struct Page*)(uintptr_t)(handle ^ page_bit) : NULL;
}

static Handle drivers_handle(Handle handle) {
  return page_of(handle) != NULL ? page_of(handle)->held : handle;
}

static bool leaves_margin(const struct Part* part, size_t size) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  return margin_bytes() == 0 ||
         (library()->memory_info(part->arena, &free_bytes, &total_bytes) == VMM_OK &&
          free_bytes >= size && free_bytes - size >= margin_bytes());
}

static int create(Handle* handle, size_t size, const void* properties, Flags flags) {
  if (segments == NULL || !is_in_pytorchs_allocator(__builtin_return_address(0))) {
    return driver.create(handle, size, properties, flags);
  }
  const struct Part* part = resident_part();
  if (part == NULL) return illegal_state;
  struct Page* page = leaves_margin(part, size) ? calloc(1, sizeof *page) : NULL;
  if (page == NULL) return out_of_memory;
  const int code = driver.create(&page->held, size, properties, flags);
  if (code != success) {
    free(page);
    return code;
  }
  *handle = (uintptr_t)page | page_bit;
  return success;
}

static int release(Handle handle) {
  struct Page* page = page_of(handle);
  const int code =
      page != NULL && page->is_committed ? success : driver.release(drivers_handle(handle));
  free(page);
  return code;
}

static int map(char* data, size_t size, size_t offset, Handle handle, Flags flags) {
  struct Segment* segment = segment_around(data);
  struct Page* page = page_of(handle);
  if (segment == NULL || page == NULL) {
    if (segment != NULL) segment->is_imported = true;
    return driver.map(data, size, offset, drivers_handle(handle), flags);
  }
  driver.release(page->held);
  page->is_committed = true;
  return code_of(library()->growable_commit(segment->buffer, (size_t)(data - segment->data), size));
}

/* PyTorch has waited for the work that used the pages. */
static int unmap(char* data, size_t size) {
  const struct Segment* segment = segment_around(data);
  if (segment == NULL || segment->is_imported) return driver.unmap(data, size);
  const size_t offset = (size_t)(data - segment->data);
  return code_of(library()->growable_decommit(segment->buffer, offset, size, VMM_WAIT_NONE));
}

/* A peer gets access to the whole tag, which keeps it across a pause. */
static int set_access(char* data, size_t size, const struct AccessDescription* rights,
                      size_t count) {
  const struct Segment* segment = segment_around(data);
  if (segment == NULL || segment->is_imported) return driver.set_access(data, size, rights, count);
  const struct Part* part = segment->part;
  vmm_status status = VMM_OK;
  for (size_t i = 0; i < count && status == VMM_OK; ++i) {
    if (rights[i].device == part->device) continue;
    status =
        library()->set_access(part->arena, part->name, rights[i].device, VMM_ACCESS_READ_WRITE);
  }
  return code_of(status);
}

static int export(void* exported, Handle handle, int type, Flags flags) {
  const struct Page* page = page_of(handle);
  if (page != NULL && page->is_committed) return not_supported;
  return driver.export(exported, drivers_handle(handle), type, flags);
}

void intercept_for_expandable_segments(const void* caller, const char* name, void** function) {
  static const struct {
    const char* name;
    void* real; /* A member of `driver`. */
    void* own;
  } functions[] = {{"cuMemAddressReserve", (void*)&driver.reserve, (void*)reserve},
                   {"cuMemAddressFree", (void*)&driver.free, (void*)free_addresses},
                   {"cuMemCreate", (void*)&driver.create, (void*)create},
                   {"cuMemRelease", (void*)&driver.release, (void*)release},
                   {"cuMemMap", (void*)&driver.map, (void*)map},
                   {"cuMemUnmap", (void*)&driver.unmap, (void*)unmap},
                   {"cuMemSetAccess", (void*)&driver.set_access, (void*)set_access},
                   {"cuMemExportToShareableHandle", (void*)&driver.export, (void*)export}};
  if (!environment()->whole_process || !is_in_pytorchs_allocator(caller)) return;
  for (size_t i = 0; i < sizeof functions / sizeof *functions; ++i) {
    if (strcmp(name, functions[i].name) != 0) continue;
    memcpy(functions[i].real, (void*)function, sizeof *function);
    *function = functions[i].own;
  }
}

/* The rest is for the Python package. */

EXPORT bool tms_vmm_has_expandable_segments(void) { return segments != NULL; }

EXPORT bool tms_vmm_can_expand_segments(void) {
  bool can_expand = true;
  pthread_mutex_lock(&mutex);
  for (const struct Segment* each = segments; each != NULL; each = each->next) {
    can_expand = can_expand && is_resident(each->part);
  }
  pthread_mutex_unlock(&mutex);
  return can_expand;
}
