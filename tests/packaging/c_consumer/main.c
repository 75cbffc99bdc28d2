/* Takes some bytes through a pause on the host backend. It is built as C99 and as C++17. */

#include <stdio.h>
#include <string.h>
#include <vmm.h>

#if defined(__cplusplus) && __cplusplus != 201703L
#error "vmm::c changed the C++ standard of its user"
#endif

int main(void) {
  vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
  vmm_arena* arena = NULL;
  void* data = NULL;
  options.backend = VMM_HOST;
  if (vmm_arena_create(0, &options, &arena) || vmm_allocate(arena, 8, "weights", &data)) {
    fprintf(stderr, "%s\n", vmm_last_error()->message);
    return 1;
  }
  memcpy(data, "weights", 8);
  if (vmm_pause(arena, VMM_ALL_TAGS, NULL) || vmm_resume(arena, VMM_ALL_TAGS, NULL)) {
    fprintf(stderr, "%s\n", vmm_last_error()->message);
    return 1;
  }
  const int changed = memcmp(data, "weights", 8) != 0;
  vmm_arena_destroy(arena);
  return changed;
}
