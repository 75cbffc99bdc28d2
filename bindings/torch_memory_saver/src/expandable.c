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

struct Properties { /* The layout of `CUmemAllocationProp`. */
  unsigned type, handle_types;
  uint64_t rest[3];
};

/* PyTorch looks all of them up before it calls any. */
static struct Driver {
  int (*reserve)(char** data, size_t size, size_t alignment, char* hint, Flags flags);
  int (*free)(char* data, size_t size);
  int (*create)(Handle* handle, size_t size, const struct Properties* properties, Flags flags);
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
  struct Part* part;
  vmm_growable* buffer;
  char* data;
  size_t size;
  bool is_imported; /* Its pages are another process's, so the buffer gives only the addresses. */
};

static pthread_mutex_t segments_mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(struct Segment*) segments;

/* Null for other addresses. PyTorch makes no two calls about one segment at once. */
static struct Segment* segment_around(const char* data) {
  pthread_mutex_lock(&segments_mutex);
  struct Segment* segment = segments;
  while (segment != NULL && (uintptr_t)data - (uintptr_t)segment->data >= segment->size) {
    segment = segment->next;
  }
  pthread_mutex_unlock(&segments_mutex);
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

/* A `with` block has pools of its own, so a segment that begins in one is a plain graph's or a
 * `MemPool`'s, and stays outside the tags as those do. */
static int reserve(char** data, size_t size, size_t alignment, char* hint, Flags flags) {
  const bool is_for_tag =
      is_in_pytorchs_allocator(__builtin_return_address(0)) && !current_region()->is_with_block;
  struct Part* part = is_for_tag ? resident_part() : NULL;
  if (part == NULL) return driver.reserve(data, size, alignment, hint, flags);
  if (part->unmapped.buffer == NULL) {
    const vmm_status made =
        library()->growable_create(part->arena, size, 0, part->name, &part->unmapped.buffer);
    if (made != VMM_OK) return code_of(made);
  }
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
  pthread_mutex_lock(&segments_mutex);
  segment->next = segments;
  segments = segment;
  pthread_mutex_unlock(&segments_mutex);
  return success;
}

static int free_addresses(char* data, size_t size) {
  struct Segment* segment = segment_around(data);
  if (segment == NULL) return driver.free(data, size);
  pthread_mutex_lock(&segments_mutex);
  if (segments == segment) segments = segment->next;
  for (struct Segment* each = segments; each != NULL; each = each->next) {
    if (each->next == segment) each->next = segment->next;
  }
  pthread_mutex_unlock(&segments_mutex);
  library()->growable_destroy(segment->buffer);
  free(segment);
  return success;
}

/* Pages. PyTorch creates all the handles for a tensor, and then maps them. It can recover only if
 * the first step runs out of memory. So a page holds its room, under the tag's limits, in the
 * part's `unmapped` buffer until it is mapped. */

struct Page {
  struct Part* part;
  size_t offset, size; /* Of its room. The size is 0 once that has been given back. */
  struct Properties properties;
  Handle own; /* The driver's, if it is mapped in a segment outside the tag. */
};

/* The driver's handles are addresses, which never have this bit. */
static const Handle page_bit = 1ULL << 63U;

/* Null for a handle of the driver's. */
static struct Page* page_of(Handle handle) {
  return (handle & page_bit) != 0 ? (struct Page*)(uintptr_t)(handle ^ page_bit) : NULL;
}

static void give_back_room(struct Page* page) {
  if (page->size == 0) return;
  struct UnmappedPages* unmapped = &page->part->unmapped;
  library()->growable_decommit(unmapped->buffer, page->offset, page->size, VMM_WAIT_NONE);
  page->size = 0;
  if (--unmapped->count == 0) unmapped->end = 0;
}

/* If the `tms_set` functions ask for other memory, the tag's could lose the tensor's bytes. */
static bool wants_other_memory(const struct Part* part) {
  const struct Region* region = current_region();
  return !region->is_with_block && !(region->inside && backup_of(region) == part->backup &&
                                     strcmp(region->tag, part->tag) == 0);
}

/* PyTorch finds out by trial how memory can be shared, so it must get the driver's refusal. */
static int check_with_driver(size_t size, const struct Properties* properties) {
  static atomic_uint accepted_types;
  if ((properties->handle_types & ~accepted_types) == 0) return success;
  Handle trial = 0;
  const int code = driver.create(&trial, size, properties, 0);
  if (code != success) return code;
  accepted_types |= properties->handle_types;
  return driver.release(trial);
}

static int create(Handle* handle, size_t size, const struct Properties* properties, Flags flags) {
  if (segments == NULL || !is_in_pytorchs_allocator(__builtin_return_address(0))) {
    return driver.create(handle, size, properties, flags);
  }
  struct Part* part = resident_part();
  if (part == NULL || wants_other_memory(part)) return illegal_state;
  struct UnmappedPages* unmapped = &part->unmapped;
  if (unmapped->buffer == NULL) return driver.create(handle, size, properties, flags);
  const int code = check_with_driver(size, properties);
  if (code != success) return code;
  struct Page* page = malloc(sizeof *page);
  if (page == NULL) return out_of_memory;
  const vmm_status status = library()->growable_commit(unmapped->buffer, unmapped->end, size);
  if (status != VMM_OK) {
    free(page);
    return code_of(status);
  }
  *page = (struct Page){part, unmapped->end, size, *properties, 0};
  unmapped->end += size;
  ++unmapped->count;
  *handle = (uintptr_t)page | page_bit;
  return success;
}

static int release(Handle handle) {
  struct Page* page = page_of(handle);
  if (page == NULL) return driver.release(handle);
  give_back_room(page);
  const int code = page->own != 0 ? driver.release(page->own) : success;
  free(page);
  return code;
}

static int map(char* data, size_t size, size_t offset, Handle handle, Flags flags) {
  struct Segment* segment = segment_around(data);
  struct Page* page = page_of(handle);
  if (page == NULL) {
    if (segment != NULL) segment->is_imported = true;
    return driver.map(data, size, offset, handle, flags);
  }
  if (segment == NULL) {
    give_back_room(page);
    const int code = driver.create(&page->own, size, &page->properties, 0);
    return code == success ? driver.map(data, size, offset, page->own, flags) : code;
  }
  /* The room goes first only if it must, since another process could then take it. */
  const size_t start = (size_t)(data - segment->data);
  const vmm_status status = library()->growable_commit(segment->buffer, start, size);
  give_back_room(page);
  return code_of(status == VMM_OK ? status
                                  : library()->growable_commit(segment->buffer, start, size));
}

/* PyTorch has waited for the work that used the pages. */
static int unmap(char* data, size_t size) {
  const struct Segment* segment = segment_around(data);
  if (segment == NULL || segment->is_imported) return driver.unmap(data, size);
  const size_t offset = (size_t)(data - segment->data);
  return code_of(library()->growable_decommit(segment->buffer, offset, size, VMM_WAIT_NONE));
}

/* A peer gets access to the whole tag, once. That holds for later pages, and across a pause. */
static int set_access(char* data, size_t size, const struct AccessDescription* rights,
                      size_t count) {
  const struct Segment* segment = segment_around(data);
  if (segment == NULL || segment->is_imported) return driver.set_access(data, size, rights, count);
  struct Part* part = segment->part;
  for (size_t i = 0; i < count; ++i) {
    const int peer = rights[i].device;
    if (peer < 0 || peer >= most_devices) return invalid_value;
    if (peer == part->device || part->has_peer[peer]) continue;
    const vmm_status status =
        library()->set_access(part->arena, part->name, peer, VMM_ACCESS_READ_WRITE);
    if (status != VMM_OK) return code_of(status);
    part->has_peer[peer] = true;
  }
  return success;
}

static int export(void* exported, Handle handle, int type, Flags flags) {
  const struct Page* page = page_of(handle);
  if (page != NULL && page->own == 0) return not_supported;
  return driver.export(exported, page != NULL ? page->own : handle, type, flags);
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
  pthread_mutex_lock(&segments_mutex);
  for (const struct Segment* each = segments; each != NULL; each = each->next) {
    can_expand = can_expand && is_resident(each->part);
  }
  pthread_mutex_unlock(&segments_mutex);
  return can_expand;
}
