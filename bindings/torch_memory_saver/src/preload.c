/* All that the preload library exports. This is its only translation unit: each header defines one
 * layer, and uses only the headers that it includes. */

#include <sys/mman.h>

#include "allocation.h"
#include "expandable.h"
#include "pausing.h"

#define EXPORT __attribute__((visibility("default")))

/* The runtimes' functions, which come here when this library is preloaded. */

/* NOLINTBEGIN(readability-identifier-naming) */
EXPORT int cudaMalloc(void** data, size_t size) { return allocate(&cuda, data, size); }
EXPORT int cudaFree(void* data) { return deallocate(&cuda, data); }
EXPORT int hipMalloc(void** data, size_t size) { return allocate(&hip, data, size); }
EXPORT int hipFree(void* data) { return deallocate(&hip, data); }

EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                            unsigned long long flags, void* result) {
  if (!load_runtime(&cuda) || cuda.get_entry_point == NULL) return not_initialized;
  const int code = cuda.get_entry_point(name, function, version, flags, result);
  if (code == success && *function != NULL) {
    intercept_if_for_segments(__builtin_return_address(0), name, function);
  }
  return code;
}
/* NOLINTEND(readability-identifier-naming) */

/* The functions of the original. The first two return a `vmm_status`. */

EXPORT int tms_pause(const char* tag) { return (int)change_tag(tag, pause_parts); }
EXPORT int tms_resume(const char* tag) { return (int)change_tag(tag, resume_parts); }

EXPORT bool tms_get_interesting_region(void) { return thread_region()->is_inside; }
EXPORT const char* tms_get_current_tag(void) { return thread_region()->tag; }
EXPORT bool tms_get_enable_cpu_backup(void) { return thread_region()->cpu_backup; }
EXPORT bool tms_get_enable_disk_backup(void) { return thread_region()->disk_backup; }
EXPORT const char* tms_get_cpu_backup_backend(void) { return thread_region()->backend; }
EXPORT bool tms_get_retain_cpu_backup(void) { return settings()->retain; }

EXPORT void tms_set_interesting_region(bool is_inside) { thread_region()->is_inside = is_inside; }
EXPORT void tms_set_current_tag(const char* tag) { thread_region()->tag = intern(tag, "default"); }
EXPORT void tms_set_enable_cpu_backup(bool enable) { thread_region()->cpu_backup = enable; }
EXPORT void tms_set_enable_disk_backup(bool enable) { thread_region()->disk_backup = enable; }
EXPORT void tms_set_cpu_backup_backend(const char* name) {
  thread_region()->backend = intern(name, "pinned");
}
EXPORT void tms_set_retain_cpu_backup(bool retain) { settings()->retain = retain; }
EXPORT void tms_set_disk_backup_dir(const char* path) {
  settings()->directory = absolute_path(path);
}

EXPORT void set_memory_margin_bytes(uint64_t bytes) {
  margin = bytes;
  for (const struct Part* part = newest_part; part != NULL; part = part->older) {
    libvmm.set_margin(part->arena, bytes);
  }
}

/* Not the original's: for a caller that copies the bytes at once. */
EXPORT uint8_t* tms_vmm_view_backup(const uint8_t* data, uint64_t size) {
  const struct Part* part = part_around(data);
  const void* view = NULL;
  if (part != NULL) libvmm.view_retained_backup(part->arena, data, size, &view);
  return (uint8_t*)view;
}

EXPORT uint8_t* tms_get_cpu_backup_pointer(const uint8_t* data, uint64_t size) {
  uint8_t* view = tms_vmm_view_backup(data, size);
  if (view == NULL) return NULL;
  /* A fork copies pinned pages, so vmm keeps backups from children. These may be meant for one. */
  const size_t offset = (uintptr_t)view % (size_t)sysconf(_SC_PAGESIZE);
  madvise(view - offset, offset + size, MADV_DOFORK);
  return view;
}

/* What the Python package needs besides. It holds a `struct Region` as opaque bytes. */

EXPORT const char* tms_vmm_environment_problem(void) { return settings()->problem; }
EXPORT const char* tms_vmm_disk_backup_dir(void) { return settings()->directory; }
EXPORT bool tms_vmm_is_whole_process(void) { return is_whole_process(); }
EXPORT bool tms_vmm_uses_device(int device) { return uses_device(device); }
EXPORT bool tms_vmm_has_expandable_segments(void) { return segments.count != 0; }
EXPORT bool tms_vmm_can_expand_segments(void) { return can_expand_segments(); }
EXPORT size_t tms_vmm_settings_size(void) { return sizeof(struct Region); }

/* Whether VMM_RENEW_ADDRESSES is set, and came too late for the arena of a device that is used. */
EXPORT bool tms_vmm_missed_renewal(int device) {
  return settings()->renew_addresses && uses_device(device) && !is_renewing_addresses[device];
}

/* A null `tag` means this thread's settings, outside their region. A null `backend` stays. */
EXPORT void tms_vmm_make_settings(void* made, const char* tag, bool cpu, bool disk,
                                  const char* backend) {
  struct Region region = *thread_region();
  if (tag != NULL) {
    region.tag = intern(tag, "default");
    region.backend = intern(backend, region.backend);
    region.cpu_backup = cpu;
    region.disk_backup = disk;
  }
  region.is_inside = tag != NULL;
  region.has_own_pools = true;
  memcpy(made, &region, sizeof region);
}

EXPORT void tms_vmm_exchange_settings(void* other) {
  const struct Region before = *thread_region();
  memcpy(thread_region(), other, sizeof before);
  memcpy(other, &before, sizeof before);
}

/* Makes the part for some settings, and gives its name. Returns a `vmm_status`. */
EXPORT int tms_vmm_open_part(const void* given, int device, const char** name) {
  struct Region region;
  memcpy(&region, given, sizeof region);
  struct Part* part = NULL;
  const vmm_status status = find_part(&region, device, &part);
  if (status == VMM_OK) *name = part->name;
  return (int)status;
}

/* The name of the part that this thread allocates in. Null outside a region. */
EXPORT const char* tms_vmm_current_part(int device) {
  const struct Region* region = thread_region();
  struct Part* part = NULL;
  return region->is_inside && find_part(region, device, &part) == VMM_OK ? part->name : NULL;
}

/* Whether `data` is in a substitute although this thread could now be given pausable memory. */
EXPORT bool tms_vmm_is_needless_substitute(int device, const void* data) {
  struct Part* part = NULL;
  return range_around(&substitutes, data) != NULL && thread_region()->is_inside &&
         find_part(thread_region(), device, &part) == VMM_OK && is_resident(part);
}
