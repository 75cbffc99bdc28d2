#pragma once

/* PyTorch's expandable segments, in a whole process. Each is a growable buffer of the process's
 * tag, and mapping a page commits it. Other callers of these driver functions get the real ones. */

#include "parts.h"
#include "ranges.h"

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
static struct {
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

/* What the segments of a device share. PyTorch holds its lock for the device in every call. */
static struct Device {
  _Atomic(const struct Part*) part; /* The process's. Null until there is a segment. */
  /* PyTorch creates all the pages for a tensor, and then maps them. It can recover only if the
   * first step runs out of memory. So until a page is mapped, it holds its memory here, under the
   * tag's limits. */
  vmm_growable* unmapped;
  size_t unmapped_size;
  bool has_peer[most_devices];
} devices[most_devices];

struct Segment {
  struct Range range;
  struct Device* device;
  vmm_growable* buffer;
  bool is_imported; /* Its pages are another process's, so the buffer gives only the addresses. */
};

static struct Ranges segments = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static struct Segment* segment_around(const char* data) {
  return (struct Segment*)range_around(&segments, data);
}

/* The process's part on the current device. Null if there is none, or it cannot grow now. */
static const struct Part* resident_part(void) {
  struct Part* part = NULL;
  int device = 0;
  const bool is_found = cuda.get_device(&device) == success &&
                        find_part(&settings()->initial, device, &part) == VMM_OK;
  return is_found && is_resident(part) ? part : NULL;
}

static bool can_expand_segments(void) {
  for (const struct Device* each = devices; each != devices + most_devices; ++each) {
    if (each->part != NULL && !is_resident(each->part)) return false;
  }
  return true;
}

static vmm_status add_segment(const struct Part* part, size_t size, char** data) {
  struct Device* device = &devices[part->device];
  if (device->part == NULL) {
    const vmm_status made =
        libvmm.growable_create(part->arena, size, 0, part->name, &device->unmapped);
    if (made != VMM_OK) return made;
    device->part = part;
  }
  struct Segment* segment = calloc(1, sizeof *segment);
  if (segment == NULL) return VMM_OUT_OF_MEMORY;
  vmm_status status = libvmm.growable_create(part->arena, size, 0, part->name, &segment->buffer);
  if (status == VMM_OK) {
    vmm_growable_info info = {.struct_size = sizeof info};
    libvmm.growable_describe(segment->buffer, &info);
    *data = info.data;
    segment->range = (struct Range){(uintptr_t)*data, (uintptr_t)*data + size};
    segment->device = device;
    if (add_range(&segments, &segment->range)) return VMM_OK;
    libvmm.growable_destroy(segment->buffer);
    status = VMM_OUT_OF_MEMORY;
  }
  free(segment);
  return status;
}

/* Where a region has pools of its own, a new segment is a plain graph's or a `MemPool`'s, and stays
 * outside the tags as those do. */
static int reserve(char** data, size_t size, size_t alignment, char* hint, Flags flags) {
  const bool is_for_tag =
      is_in_pytorchs_allocator(__builtin_return_address(0)) && !thread_region()->has_own_pools;
  const struct Part* part = is_for_tag ? resident_part() : NULL;
  return part != NULL ? code_of(add_segment(part, size, data))
                      : driver.reserve(data, size, alignment, hint, flags);
}

static int free_addresses(char* data, size_t size) {
  struct Segment* segment = segment_around(data);
  if (segment == NULL) return driver.free(data, size);
  remove_range(&segments, &segment->range);
  libvmm.growable_destroy(segment->buffer);
  free(segment);
  return success;
}

/* What a handle that this library gave PyTorch points to. */
struct Page {
  struct Device* device;
  size_t unmapped_size; /* Its share of the device's `unmapped` buffer, until it is mapped. */
  struct Properties properties;
  Handle own; /* The driver's, if it is mapped in a segment outside the tag. */
};

/* The driver's handles are addresses, which never have this bit. */
static const Handle page_bit = 1ULL << 63U;

/* Null for a handle of the driver's. */
static struct Page* page_of(Handle handle) {
  return (handle & page_bit) != 0 ? (struct Page*)(uintptr_t)(handle ^ page_bit) : NULL;
}

static void decommit_unmapped(struct Page* page) {
  if (page->unmapped_size == 0) return;
  const size_t start = page->device->unmapped_size -= page->unmapped_size;
  libvmm.growable_decommit(page->device->unmapped, start, page->unmapped_size, VMM_WAIT_NONE);
  page->unmapped_size = 0;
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
  if (segments.count == 0 || !is_in_pytorchs_allocator(__builtin_return_address(0))) {
    return driver.create(handle, size, properties, flags);
  }
  const struct Part* part = resident_part();
  if (part == NULL) return illegal_state;
  /* If the `tms_set` functions ask for other memory, the tag's could lose the tensor's bytes. */
  const struct Region* region = thread_region();
  if (!region->has_own_pools && !(region->is_inside && is_for(part, region))) return illegal_state;
  struct Device* device = &devices[part->device];
  if (device->part == NULL) return driver.create(handle, size, properties, flags);
  const int code = check_with_driver(size, properties);
  if (code != success) return code;
  struct Page* page = malloc(sizeof *page);
  if (page == NULL) return out_of_memory;
  const vmm_status status = libvmm.growable_commit(device->unmapped, device->unmapped_size, size);
  if (status != VMM_OK) {
    free(page);
    return code_of(status);
  }
  *page = (struct Page){device, size, *properties, 0};
  device->unmapped_size += size;
  *handle = (uintptr_t)page | page_bit;
  return success;
}

static int release(Handle handle) {
  struct Page* page = page_of(handle);
  if (page == NULL) return driver.release(handle);
  decommit_unmapped(page);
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
    decommit_unmapped(page);
    const int code = driver.create(&page->own, size, &page->properties, 0);
    return code == success ? driver.map(data, size, offset, page->own, flags) : code;
  }
  /* The page's memory goes first only if it must, since another process could then take it. */
  const size_t start = (uintptr_t)data - segment->range.begin;
  const vmm_status status = libvmm.growable_commit(segment->buffer, start, size);
  decommit_unmapped(page);
  return code_of(status == VMM_OK ? status : libvmm.growable_commit(segment->buffer, start, size));
}

/* PyTorch has waited for the work that used the pages. */
static int unmap(char* data, size_t size) {
  const struct Segment* segment = segment_around(data);
  if (segment == NULL || segment->is_imported) return driver.unmap(data, size);
  const size_t start = (uintptr_t)data - segment->range.begin;
  return code_of(libvmm.growable_decommit(segment->buffer, start, size, VMM_WAIT_NONE));
}

/* A peer gets access to the whole tag, once. That holds for later pages, and across a pause. */
static int set_access(char* data, size_t size, const struct AccessDescription* rights,
                      size_t count) {
  const struct Segment* segment = segment_around(data);
  if (segment == NULL || segment->is_imported) return driver.set_access(data, size, rights, count);
  const struct Part* part = segment->device->part;
  for (size_t i = 0; i < count; ++i) {
    const int peer = rights[i].device;
    if (peer < 0 || peer >= most_devices) return invalid_value;
    if (peer == part->device || segment->device->has_peer[peer]) continue;
    const vmm_status status =
        libvmm.set_access(part->arena, part->name, peer, VMM_ACCESS_READ_WRITE);
    if (status != VMM_OK) return code_of(status);
    segment->device->has_peer[peer] = true;
  }
  return success;
}

static int export(void* exported, Handle handle, int type, Flags flags) {
  const struct Page* page = page_of(handle);
  if (page != NULL && page->own == 0) return not_supported;
  return driver.export(exported, page != NULL ? page->own : handle, type, flags);
}

/* `function` is the driver's function of that name, which `caller` has looked up. */
static void intercept_if_for_segments(const void* caller, const char* name, void** function) {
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
  if (!is_whole_process() || !is_in_pytorchs_allocator(caller)) return;
  for (size_t i = 0; i < sizeof functions / sizeof *functions; ++i) {
    if (strcmp(name, functions[i].name) != 0) continue;
    memcpy(functions[i].real, (void*)function, sizeof *function);
    *function = functions[i].own;
  }
}
