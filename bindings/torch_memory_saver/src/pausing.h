#pragma once

/* Pauses and resumes the parts of a tag, on every device: all of them or none. */

#include "parts.h"

struct Selection {
  size_t count;
  struct Part** parts;
  const char** names; /* Null-terminated. A part has the same name on every device. */
  size_t arena_count;
  vmm_arena* arenas[most_devices];
  vmm_group* group; /* Null if there is only one arena. */
};

static vmm_status pause_parts(const struct Selection* chosen) {
  return chosen->group != NULL ? libvmm.group_pause(chosen->group, chosen->names, NULL, NULL)
                               : libvmm.pause(chosen->arenas[0], chosen->names, NULL);
}

/* Returns whether the arena's margin was `from`, and so has been changed. */
static bool replace_margin(vmm_arena* arena, size_t from, size_t to) {
  size_t present = 0;
  return libvmm.get_margin(arena, &present) == VMM_OK && present == from &&
         libvmm.set_margin(arena, to) == VMM_OK;
}

static vmm_status resume_parts(const struct Selection* chosen) {
  /* This library's margin is for new allocations, and must not keep a tag from waking. One that the
   * program has set through vmm stays. */
  bool is_lifted[most_devices] = {false};
  for (size_t i = 0; margin != 0 && i < chosen->arena_count; ++i) {
    is_lifted[i] = replace_margin(chosen->arenas[i], margin, 0);
  }
  vmm_status status = chosen->group != NULL
                          ? libvmm.group_resume(chosen->group, chosen->names, NULL)
                          : libvmm.resume(chosen->arenas[0], chosen->names, NULL);
  for (size_t i = 0; i < chosen->arena_count; ++i) {
    if (is_lifted[i]) replace_margin(chosen->arenas[i], 0, margin);
  }
  /* A backup that is not retained goes back in the background. For "mmap", wait until it has. */
  for (size_t i = 0; status == VMM_OK && i < chosen->count; ++i) {
    const struct Part* part = chosen->parts[i];
    const vmm_tag_options options = options_for(part->backup);
    if (part->has_mmap_backend && !options.retain && !options.detect_changes) {
      status = libvmm.drop_backups(part->arena, VMM_TAGS(part->name));
    }
  }
  return status;
}

static void add_arena(struct Selection* chosen, vmm_arena* arena) {
  for (size_t i = 0; i < chosen->arena_count; ++i) {
    if (chosen->arenas[i] == arena) return;
  }
  chosen->arenas[chosen->arena_count++] = arena;
}

/* A null or empty `tag` means all. `change` is one of the two functions above. */
static vmm_status change_tag(const char* tag, vmm_status (*change)(const struct Selection*)) {
  struct Part* const newest = newest_part;
  size_t capacity = 1;
  for (const struct Part* part = newest; part != NULL; part = part->older) ++capacity;
  struct Part* parts[capacity];
  const char* names[capacity];
  struct Selection chosen = {.parts = parts, .names = names};
  vmm_status status = VMM_OK;
  for (struct Part* part = newest; part != NULL; part = part->older) {
    if (tag != NULL && *tag != '\0' && strcmp(part->tag, tag) != 0) continue;
    parts[chosen.count] = part;
    names[chosen.count++] = part->name;
    add_arena(&chosen, part->arena);
    ++part->changes;
    if (status == VMM_OK) status = update_options(part, 0);
  }
  if (chosen.count == 0) return VMM_OK;
  names[chosen.count] = NULL;
  if (status == VMM_OK && chosen.arena_count > 1) {
    status = libvmm.group_create(chosen.arenas, chosen.arena_count, &chosen.group);
  }
  if (status == VMM_OK) status = change(&chosen);
  libvmm.group_destroy(chosen.group);
  for (size_t i = 0; i < chosen.count; ++i) --parts[i]->changes;
  return status;
}
