/* The list of parts, and what all their memory has in common. */

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "preload.h"

/* Two threads may add the same part, which does no harm. */
static _Atomic(struct Part*) parts;
static atomic_size_t margin;

/* The arenas that were opened with `renew_addresses`, by device. */
static atomic_bool renews_addresses[most_devices];

struct Part* first_part(void) { return parts; }

size_t margin_bytes(void) { return margin; }

static bool uses_device(int device) {
  const struct Part* part = parts;
  while (part != NULL && part->device != device) part = part->next;
  return part != NULL;
}

bool is_resident(const struct Part* part) {
  bool paused = true;
  return part->changes == 0 && library()->is_paused(part->arena, part->name, &paused) == VMM_OK &&
         !paused;
}

vmm_status pass_on_settings(struct Part* part) {
  const vmm_tag_options options = options_for(part->backup);
  const unsigned changed = (options.retain != part->retain ? VMM_OPTION_RETAIN : 0U) |
                           (options.directory != part->directory ? VMM_OPTION_DIRECTORY : 0U);
  const vmm_status status = library()->update(part->arena, part->name, &options, changed);
  if (status != VMM_OK) return status;
  part->retain = options.retain;
  part->directory = options.directory;
  return VMM_OK;
}

/* Sets only the options that the part needs to differ from the defaults. */
static vmm_status configure(struct Part* part) {
  const vmm_tag_options options = options_for(part->backup);
  const unsigned needed = (options.contents != VMM_CONTENTS_KEEP ? VMM_OPTION_CONTENTS : 0U) |
                          (options.storage != VMM_STORAGE_HOST ? VMM_OPTION_STORAGE : 0U) |
                          (options.retain ? VMM_OPTION_RETAIN : 0U) |
                          (options.detect_changes ? VMM_OPTION_DETECT_CHANGES : 0U) |
                          (options.pack ? VMM_OPTION_PACK : 0U) |
                          (options.directory != NULL ? VMM_OPTION_DIRECTORY : 0U);
  part->retain = options.retain;
  part->directory = options.directory;
  return library()->update(part->arena, part->name, &options, needed);
}

/* An arena gets the margin with its first part. After that, whoever sets one last decides. */
static vmm_status pass_on_margin(const struct Part* part) {
  if (margin == 0 || uses_device(part->device)) return VMM_OK;
  return library()->set_margin(part->arena, margin);
}

/* An arena that is open already stays as it is. */
static vmm_status open_arena(int device, vmm_arena** arena) {
  if (environment()->renew_addresses) {
    vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
    options.renew_addresses = true;
    const vmm_status status = library()->process_arena(device, &options, arena);
    if (status == VMM_OK && device < most_devices) renews_addresses[device] = true;
    if (status != VMM_INVALID_STATE) return status;
  }
  return library()->process_arena(device, NULL, arena);
}

/* Programs register this memory with network cards, as they can that of `cudaMalloc`. */
static vmm_status allow_rdma(const struct Part* part) {
  unsigned supported = 0;
  vmm_status status = library()->supported_properties(part->arena, &supported);
  if (status != VMM_OK || (supported & VMM_PROPERTY_RDMA) == 0) return status;
  status = library()->set_properties(part->arena, part->name, VMM_PROPERTY_RDMA);
  return status == VMM_INVALID_STATE ? VMM_OK : status; /* The program has set the tag up itself. */
}

static vmm_status add_part(const struct Region* region, int device, struct Part** added) {
  if (library() == NULL) return VMM_UNAVAILABLE;
  const enum Backup backup = backup_of(region);
  const char* directory = options_for(backup).directory;
  if (environment()->problem != NULL || (directory != NULL && !make_directories(directory))) {
    return VMM_INVALID_ARGUMENT;
  }
  static const char* const suffixes[] = {"discard", "cpu", "disk"};
  const size_t length = strlen(region->tag) + sizeof "/discard";
  struct Part* part = malloc(sizeof *part + length);
  if (part == NULL) return VMM_OUT_OF_MEMORY;
  *part = (struct Part){.next = parts, .tag = region->tag, .backup = backup, .device = device};
  snprintf(part->name, length, "%s/%s", region->tag, suffixes[backup]);
  vmm_status status = open_arena(device, &part->arena);
  if (status == VMM_OK) status = configure(part);
  if (status == VMM_OK) status = allow_rdma(part);
  if (status == VMM_OK) status = pass_on_margin(part);
  if (status != VMM_OK) {
    free(part);
    return status;
  }
  while (!atomic_compare_exchange_weak(&parts, &part->next, part)) continue;
  *added = part;
  return VMM_OK;
}

static bool is_for(const struct Part* part, const struct Region* region, int device) {
  return part->device == device && part->backup == backup_of(region) &&
         strcmp(part->tag, region->tag) == 0;
}

vmm_status find_part(const struct Region* region, int device, struct Part** found) {
  struct Part* part = parts;
  while (part != NULL && !is_for(part, region, device)) part = part->next;
  const vmm_status status = part != NULL ? VMM_OK : add_part(region, device, &part);
  if (status != VMM_OK) return status;
  if (strcmp(region->backend, "mmap") == 0) part->has_mmap_backend = true;
  *found = part;
  return VMM_OK;
}

const struct Part* part_around(const void* data) {
  vmm_buffer_info info = {.struct_size = sizeof info};
  const vmm_arena* searched = NULL;
  for (const struct Part* part = parts; part != NULL; part = part->next) {
    if (part->arena != searched && library()->find(part->arena, data, &info) != VMM_OK) return NULL;
    searched = part->arena;
    if (info.data != NULL && strcmp(info.tag, part->name) == 0) return part;
  }
  return NULL;
}

EXPORT void set_memory_margin_bytes(uint64_t bytes) {
  margin = bytes;
  for (const struct Part* part = parts; part != NULL; part = part->next) {
    library()->set_margin(part->arena, bytes);
  }
}

/* The rest is for the Python package. */

/* Makes the part for some settings, and gives its name. Returns a `vmm_status`. */
EXPORT int tms_vmm_open_part(const void* settings, int device, const char** name) {
  struct Region region;
  memcpy(&region, settings, sizeof region);
  struct Part* part = NULL;
  const vmm_status status = find_part(&region, device, &part);
  if (status == VMM_OK) *name = part->name;
  return (int)status;
}

/* The name of the part that this thread allocates in. Null outside a region. */
EXPORT const char* tms_vmm_current_part(int device) {
  const char* name = NULL;
  if (current_region()->inside) tms_vmm_open_part(current_region(), device, &name);
  return name;
}

EXPORT bool tms_vmm_uses_device(int device) { return uses_device(device); }

/* Whether VMM_RENEW_ADDRESSES is set, and came too late for the device's arena. */
EXPORT bool tms_vmm_missed_renewal(int device) {
  return environment()->renew_addresses && device < most_devices && !renews_addresses[device];
}
