/* A tag here may mix kinds of backup, and one in vmm may not. So each tag has up to three parts on
 * a device, which are vmm's tags "<tag>/discard", "<tag>/cpu" and "<tag>/disk". */

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "preload.h"

struct Part {
  const struct Part* next;
  const char* tag;
  enum Backup backup;
  int device;
  vmm_arena* arena;
  char name[];
};

/* Parts are only ever added, at the front, and only once the library is loaded. Two threads may add
 * the same one, which does no harm. */
static _Atomic(const struct Part*) parts;

static void make_directories(const char* path) {
  char prefix[PATH_MAX];
  for (size_t end = 1; end <= strlen(path); ++end) {
    if (path[end] != '/' && path[end] != '\0') continue;
    snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
    mkdir(prefix, 0777); /* A failure shows when the backup is made. */
  }
}

static vmm_status configure(const struct Part* part) {
  const vmm_tag_options options = options_for(part->backup);
  if (options.directory != NULL) make_directories(options.directory);
  return library()->configure(part->arena, part->name, &options);
}

/* An arena that is open already stays as it is. */
static vmm_status open_arena(int device, vmm_arena** arena) {
  if (renews_addresses()) {
    vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
    options.renew_addresses = true;
    const vmm_status status = library()->process_arena(device, &options, arena);
    if (status != VMM_INVALID_STATE) return status;
  }
  return library()->process_arena(device, NULL, arena);
}

static vmm_status find_part(struct Region region, int device, const struct Part** found) {
  for (const struct Part* part = parts; part != NULL; part = part->next) {
    *found = part;
    if (part->device == device && part->backup == region.backup &&
        strcmp(part->tag, region.tag) == 0) {
      return VMM_OK;
    }
  }
  static const char* const suffixes[] = {"discard", "cpu", "disk"};
  const size_t length = strlen(region.tag) + sizeof "/discard";
  struct Part* part = malloc(sizeof *part + length);
  if (part == NULL) return VMM_OUT_OF_MEMORY;
  *part =
      (struct Part){.next = parts, .tag = region.tag, .backup = region.backup, .device = device};
  snprintf(part->name, length, "%s/%s", region.tag, suffixes[region.backup]);
  vmm_status status = open_arena(device, &part->arena);
  if (status == VMM_OK) status = configure(part);
  if (status != VMM_OK) {
    free(part);
    return status;
  }
  while (!atomic_compare_exchange_weak(&parts, &part->next, part)) continue;
  *found = part;
  return VMM_OK;
}

vmm_status allocate_in(struct Region region, int device, size_t size, void** data) {
  if (library() == NULL) return VMM_UNAVAILABLE;
  const struct Part* part = NULL;
  vmm_status status = find_part(region, device, &part);
  if (status == VMM_OK) status = library()->set_margin(part->arena, margin_bytes());
  return status == VMM_OK ? library()->allocate(part->arena, size, part->name, data) : status;
}

static const struct Part* part_around(const void* data) {
  vmm_buffer_info info = {.struct_size = sizeof info};
  const vmm_arena* searched = NULL;
  for (const struct Part* part = parts; part != NULL; part = part->next) {
    if (part->arena != searched && library()->find(part->arena, data, &info) != VMM_OK) return NULL;
    searched = part->arena;
    if (info.data != NULL && strcmp(info.tag, part->name) == 0) return part;
  }
  return NULL;
}

vmm_arena* owner_of(const void* data) {
  const struct Part* part = part_around(data);
  return part != NULL ? part->arena : NULL;
}

static bool is_of(const struct Part* part, const char* tag, int device) {
  return part->device == device && (tag == NULL || *tag == '\0' || strcmp(part->tag, tag) == 0);
}

typedef vmm_status Change(vmm_arena*, vmm_tags, vmm_report*);

/* One call for all the parts on a device, so that they change together or not at all. */
static vmm_status change_device(const struct Part* first, const char* tag, int device,
                                Change* change) {
  size_t count = 0;
  for (const struct Part* part = first; part != NULL; part = part->next) {
    count += is_of(part, tag, device);
  }
  if (count == 0) return VMM_OK;
  const char** names = (const char**)calloc(count + 1, sizeof *names);
  if (names == NULL) return VMM_OUT_OF_MEMORY;
  vmm_status status = VMM_OK;
  vmm_arena* arena = NULL;
  for (const struct Part* part = first; part != NULL && status == VMM_OK; part = part->next) {
    if (!is_of(part, tag, device)) continue;
    names[--count] = part->name;
    arena = part->arena;
    status = configure(part); /* The process's settings may have changed. */
  }
  /* The margin is for new allocations, and must not keep a tag from waking. */
  if (status == VMM_OK) status = library()->set_margin(arena, 0);
  if (status == VMM_OK) status = change(arena, names, NULL);
  free((void*)names);
  return status;
}

static int change_all(const char* tag, Change* change) {
  const struct Part* first = parts;
  int last_device = 0;
  for (const struct Part* part = first; part != NULL; part = part->next) {
    if (part->device > last_device) last_device = part->device;
  }
  vmm_status status = VMM_OK;
  for (int device = 0; device <= last_device && status == VMM_OK; ++device) {
    status = change_device(first, tag, device, change);
  }
  return (int)status;
}

/* These two return a `vmm_status`. */
EXPORT int tms_pause(const char* tag) {
  return parts != NULL ? change_all(tag, library()->pause) : 0;
}
EXPORT int tms_resume(const char* tag) {
  return parts != NULL ? change_all(tag, library()->resume) : 0;
}

EXPORT uint8_t* tms_get_cpu_backup_pointer(const uint8_t* data, uint64_t size) {
  const struct Part* part = part_around(data);
  bool paused = false;
  const void* view = NULL;
  if (part != NULL) library()->is_paused(part->arena, part->name, &paused);
  if (paused) library()->view_backup(part->arena, data, size, &view);
  return (uint8_t*)view;
}

EXPORT bool tms_vmm_uses_device(int device) {
  const struct Part* part = parts;
  while (part != NULL && part->device != device) part = part->next;
  return part != NULL;
}
