/* Pausing and resuming the parts of a tag, and reading their backups. */

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload.h"

/* The parts of one tag, or of all, on every device. They change together or not at all. */
struct Selection {
  struct Part* first;
  const char* tag;
};

static struct Part* next_in(struct Selection selection, struct Part* from) {
  const bool all = selection.tag == NULL || *selection.tag == '\0';
  while (from != NULL && !all && strcmp(from->tag, selection.tag) != 0) {
    from = from->next;
  }
  return from;
}

#define FOR_EACH_PART(part, selection)                                               \
  for (struct Part * (part) = next_in(selection, (selection).first); (part) != NULL; \
       (part) = next_in(selection, (part)->next))

/* What a selection comes to for libvmm. */
struct Target {
  const char** names; /* Null-terminated. A part has the same name on every device. */
  vmm_arena** arenas;
  size_t arena_count;
  vmm_group* group; /* Null if there is only one arena. */
};

typedef vmm_status Change(struct Selection, const struct Target*);

static vmm_status pause_parts(struct Selection selection, const struct Target* target) {
  FOR_EACH_PART(part, selection) {
    const char* directory = options_for(part->backup).directory;
    if (directory != NULL) make_directories(directory); /* The pause names a failure. */
  }
  return target->group != NULL ? library()->group_pause(target->group, target->names, NULL, NULL)
                               : library()->pause(target->arenas[0], target->names, NULL);
}

/* Returns whether the arena's margin was `from`, and so has been changed. */
static bool replace_margin(vmm_arena* arena, size_t from, size_t to) {
  size_t present = 0;
  return library()->get_margin(arena, &present) == VMM_OK && present == from &&
         library()->set_margin(arena, to) == VMM_OK;
}

static vmm_status resume_parts(struct Selection selection, const struct Target* target) {
  /* This library's margin is for new allocations, and must not keep a tag from waking. One that the
   * program has set through vmm stays. */
  const size_t margin = margin_bytes();
  bool is_lifted[most_devices] = {false};
  for (size_t i = 0; margin != 0 && i < target->arena_count; ++i) {
    is_lifted[i] = replace_margin(target->arenas[i], margin, 0);
  }
  vmm_status status = target->group != NULL
                          ? library()->group_resume(target->group, target->names, NULL)
                          : library()->resume(target->arenas[0], target->names, NULL);
  for (size_t i = 0; i < target->arena_count; ++i) {
    if (is_lifted[i]) replace_margin(target->arenas[i], 0, margin_bytes());
  }
  /* A backup that is not retained goes back in the background. For "mmap", wait until it has. */
  FOR_EACH_PART(part, selection) {
    const vmm_tag_options options = options_for(part->backup);
    if (status == VMM_OK && part->has_mmap_backend && !options.retain && !options.detect_changes) {
      status = library()->drop_backups(part->arena, VMM_TAGS(part->name));
    }
  }
  return status;
}

static void add_arena(struct Target* target, vmm_arena* arena) {
  for (size_t i = 0; i < target->arena_count; ++i) {
    if (target->arenas[i] == arena) return;
  }
  target->arenas[target->arena_count++] = arena;
}

/* `target` is empty, and has room for `count` parts. */
static vmm_status change_target(struct Selection selection, size_t count, struct Target* target,
                                Change* change) {
  vmm_status status = VMM_OK;
  FOR_EACH_PART(part, selection) {
    target->names[--count] = part->name;
    add_arena(target, part->arena);
    ++part->changes;
    if (status == VMM_OK) status = pass_on_settings(part);
  }
  if (status == VMM_OK && target->arena_count > 1) {
    status = library()->group_create(target->arenas, target->arena_count, &target->group);
  }
  if (status == VMM_OK) status = change(selection, target);
  library()->group_destroy(target->group);
  FOR_EACH_PART(part, selection)-- part->changes;
  return status;
}

static int change_all(const char* tag, Change* change) {
  const struct Selection selection = {first_part(), tag};
  size_t count = 0;
  FOR_EACH_PART(part, selection)++ count;
  if (count == 0) return VMM_OK;
  struct Target target = {.names = (const char**)calloc(count + 1, sizeof(const char*)),
                          .arenas = (vmm_arena**)calloc(count, sizeof(vmm_arena*))};
  const vmm_status status = target.names != NULL && target.arenas != NULL
                                ? change_target(selection, count, &target, change)
                                : VMM_OUT_OF_MEMORY;
  free((void*)target.names);
  free((void*)target.arenas);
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
