/* Pausing and resuming the parts of a tag, and reading their backups. */

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload.h"

/* The parts of one tag, or of all, on one device. They change together or not at all. */
struct Selection {
  struct Part* first;
  const char* tag;
  int device;
};

static struct Part* next_in(struct Selection selection, struct Part* from) {
  const bool all = selection.tag == NULL || *selection.tag == '\0';
  while (from != NULL &&
         !(from->device == selection.device && (all || strcmp(from->tag, selection.tag) == 0))) {
    from = from->next;
  }
  return from;
}

#define FOR_EACH_PART(part, selection)                                               \
  for (struct Part * (part) = next_in(selection, (selection).first); (part) != NULL; \
       (part) = next_in(selection, (part)->next))

typedef vmm_status Change(struct Selection, vmm_arena*, vmm_tags);

static vmm_status pause_parts(struct Selection selection, vmm_arena* arena, vmm_tags names) {
  FOR_EACH_PART(part, selection) {
    const char* directory = options_for(part->backup).directory;
    if (directory != NULL) make_directories(directory); /* The pause names a failure. */
  }
  return library()->pause(arena, names, NULL);
}

static vmm_status resume_parts(struct Selection selection, vmm_arena* arena, vmm_tags names) {
  /* The margin is for new allocations, and must not keep a tag from waking. */
  library()->set_margin(arena, 0);
  vmm_status status = library()->resume(arena, names, NULL);
  library()->set_margin(arena, margin_bytes());
  /* A backup that is not retained goes back in the background. For "mmap", wait until it has. */
  FOR_EACH_PART(part, selection) {
    const vmm_tag_options options = options_for(part->backup);
    if (status == VMM_OK && part->has_mmap_backend && !options.retain && !options.detect_changes) {
      status = library()->drop_backups(arena, VMM_TAGS(part->name));
    }
  }
  return status;
}

static vmm_status change_device(struct Selection selection, Change* change) {
  size_t count = 0;
  FOR_EACH_PART(part, selection)++ count;
  if (count == 0) return VMM_OK;
  const char** names = (const char**)calloc(count + 1, sizeof *names);
  if (names == NULL) return VMM_OUT_OF_MEMORY;
  vmm_status status = VMM_OK;
  vmm_arena* arena = NULL;
  FOR_EACH_PART(part, selection) {
    names[--count] = part->name;
    arena = part->arena;
    ++part->changes;
    if (status == VMM_OK) status = configure(part); /* The process's settings may have changed. */
  }
  if (status == VMM_OK) status = change(selection, arena, names);
  FOR_EACH_PART(part, selection)-- part->changes;
  free((void*)names);
  return status;
}

static int change_all(const char* tag, Change* change) {
  struct Selection selection = {first_part(), tag, 0};
  int last_device = 0;
  for (const struct Part* part = selection.first; part != NULL; part = part->next) {
    if (part->device > last_device) last_device = part->device;
  }
  vmm_status status = VMM_OK;
  for (; selection.device <= last_device && status == VMM_OK; ++selection.device) {
    status = change_device(selection, change);
  }
  return (int)status;
}

/* These two return a `vmm_status`. */
EXPORT int tms_pause(const char* tag) { return change_all(tag, pause_parts); }
EXPORT int tms_resume(const char* tag) { return change_all(tag, resume_parts); }

/* For the Python package, when it copies the bytes at once. */
EXPORT uint8_t* tms_vmm_view_backup(const uint8_t* data, uint64_t size) {
  const struct Part* part = part_around(data);
  const void* view = NULL;
  if (part != NULL) library()->view_retained_backup(part->arena, data, size, &view);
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
