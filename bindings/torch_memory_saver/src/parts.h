#pragma once

/* A tag here may mix kinds of backup, and one in vmm may not. So each tag has up to three parts on
 * a device, which are vmm's tags "<tag>/discard", "<tag>/cpu" and "<tag>/disk". */

#include "libraries.h"
#include "settings.h"

enum { most_devices = 128 }; /* As in libvmm. */

struct Part {
  struct Part* older;
  const char* tag;
  enum Backup backup;
  int device;
  vmm_arena* arena;
  atomic_bool has_mmap_backend;
  atomic_int changes; /* The pauses and resumes of it that are under way. */
  /* The process's settings as the part was last given them. */
  atomic_bool retain;
  _Atomic(const char*) directory;
  char name[];
};

/* Parts are never removed, and there are none until libvmm is loaded. Two threads may add the same
 * part, which does no harm. */
static _Atomic(struct Part*) newest_part;
static atomic_size_t margin;
static atomic_bool is_renewing_addresses[most_devices];

static bool uses_device(int device) {
  const struct Part* part = newest_part;
  while (part != NULL && part->device != device) part = part->older;
  return part != NULL;
}

/* False while it is paused, or being paused or resumed. */
static bool is_resident(const struct Part* part) {
  bool paused = true;
  return part->changes == 0 && libvmm.is_paused(part->arena, part->name, &paused) == VMM_OK &&
         !paused;
}

static vmm_tag_options options_for(enum Backup backup) {
  const bool is_packed = backup != no_backup && settings()->detect_and_pack;
  return (vmm_tag_options){
      .struct_size = sizeof(vmm_tag_options),
      .contents = backup == no_backup ? VMM_CONTENTS_DISCARD : VMM_CONTENTS_KEEP,
      .storage = backup == disk_backup ? VMM_STORAGE_DISK : VMM_STORAGE_HOST,
      .retain = backup == cpu_backup && settings()->retain,
      .detect_changes = is_packed,
      .pack = is_packed,
      .directory = backup == disk_backup ? settings()->directory : NULL};
}

/* Sets `members`, and those of the process's settings that have changed since the last time. The
 * other options stay, since the program may have set them through vmm. */
static vmm_status update_options(struct Part* part, unsigned members) {
  const vmm_tag_options options = options_for(part->backup);
  if (options.directory != NULL) make_directories(options.directory); /* libvmm names a failure. */
  if (options.retain != part->retain) members |= VMM_OPTION_RETAIN;
  if (options.directory != part->directory) members |= VMM_OPTION_DIRECTORY;
  const vmm_status status = libvmm.update(part->arena, part->name, &options, members);
  if (status != VMM_OK) return status;
  part->retain = options.retain;
  part->directory = options.directory;
  return VMM_OK;
}

/* An arena that is open already stays as it is. */
static vmm_status open_arena(int device, vmm_arena** arena) {
  if (settings()->renew_addresses) {
    vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
    options.renew_addresses = true;
    const vmm_status status = libvmm.process_arena(device, &options, arena);
    if (status == VMM_OK) is_renewing_addresses[device] = true;
    if (status != VMM_INVALID_STATE) return status;
  }
  return libvmm.process_arena(device, NULL, arena);
}

/* Programs register this memory with network cards, as they can that of `cudaMalloc`. */
static vmm_status allow_rdma(const struct Part* part) {
  unsigned supported = 0;
  vmm_status status = libvmm.supported_properties(part->arena, &supported);
  if (status != VMM_OK || (supported & VMM_PROPERTY_RDMA) == 0) return status;
  status = libvmm.set_properties(part->arena, part->name, VMM_PROPERTY_RDMA);
  return status == VMM_INVALID_STATE ? VMM_OK : status; /* The program has set the tag up itself. */
}

/* Sets only the options in which the part differs from the defaults. */
static vmm_status set_up(struct Part* part) {
  const vmm_tag_options options = options_for(part->backup);
  if (settings()->problem[0] != '\0' ||
      (options.directory != NULL && !make_directories(options.directory))) {
    return VMM_INVALID_ARGUMENT;
  }
  unsigned members = options.pack ? VMM_OPTION_DETECT_CHANGES | VMM_OPTION_PACK : 0U;
  if (part->backup == no_backup) members |= VMM_OPTION_CONTENTS;
  if (part->backup == disk_backup) members |= VMM_OPTION_STORAGE;
  vmm_status status = open_arena(part->device, &part->arena);
  if (status == VMM_OK) status = update_options(part, members);
  if (status == VMM_OK) status = allow_rdma(part);
  /* An arena gets the margin with its first part. After that, whoever sets one last decides. */
  if (status != VMM_OK || margin == 0 || uses_device(part->device)) return status;
  return libvmm.set_margin(part->arena, margin);
}

static vmm_status add_part(const char* tag, enum Backup backup, int device, struct Part** added) {
  static const char* const suffixes[] = {"discard", "cpu", "disk"};
  if (!load_libvmm()) return VMM_UNAVAILABLE;
  const size_t size = strlen(tag) + sizeof "/discard";
  struct Part* part = malloc(sizeof *part + size);
  if (part == NULL) return VMM_OUT_OF_MEMORY;
  *part = (struct Part){.tag = tag, .backup = backup, .device = device};
  snprintf(part->name, size, "%s/%s", tag, suffixes[backup]);
  const vmm_status status = set_up(part);
  if (status != VMM_OK) {
    free(part);
    return status;
  }
  while (!atomic_compare_exchange_weak(&newest_part, &part->older, part)) continue;
  *added = part;
  return VMM_OK;
}

static bool is_for(const struct Part* part, const struct Region* region) {
  return part->backup == backup_of(region) && strcmp(part->tag, region->tag) == 0;
}

/* Makes it if there is none. */
static vmm_status find_part(const struct Region* region, int device, struct Part** found) {
  struct Part* part = newest_part;
  while (part != NULL && (part->device != device || !is_for(part, region))) part = part->older;
  const vmm_status status =
      part != NULL ? VMM_OK : add_part(region->tag, backup_of(region), device, &part);
  if (status != VMM_OK) return status;
  if (strcmp(region->backend, "mmap") == 0) part->has_mmap_backend = true;
  *found = part;
  return VMM_OK;
}

/* Null for a foreign pointer. */
static const struct Part* part_around(const void* data) {
  vmm_buffer_info info = {.struct_size = sizeof info};
  const vmm_arena* searched = NULL;
  for (const struct Part* part = newest_part; part != NULL; part = part->older) {
    if (part->arena != searched && libvmm.find(part->arena, data, &info) != VMM_OK) return NULL;
    searched = part->arena;
    if (info.data != NULL && strcmp(info.tag, part->name) == 0) return part;
  }
  return NULL;
}
