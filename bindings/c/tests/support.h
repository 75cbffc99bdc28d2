#ifndef SUPPORT_H
#define SUPPORT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vmm.h>

#define MIB ((size_t)1 << 20)
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == VMM_OK)

static vmm_backend backend;

static inline void check(bool holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d, backend %d: %s\nlast error: %s\n", line, (int)backend, text,
          vmm_last_error()->message);
  _Exit(1);
}

static inline vmm_arena* open_arena(const vmm_quota* quota) {
  vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
  options.backend = backend;
  options.quota = quota;
  vmm_arena* arena = NULL;
  OK(vmm_arena_create(0, &options, &arena));
  return arena;
}

static inline void* filled(vmm_arena* arena, const char* tag, size_t size, uint8_t value) {
  void* data = NULL;
  OK(vmm_allocate(arena, size, tag, &data));
  OK(vmm_fill(arena, data, value, size));
  return data;
}

static inline uint8_t byte_at(vmm_arena* arena, const void* data, size_t offset) {
  uint8_t value = 0;
  OK(vmm_copy(arena, &value, (const char*)data + offset, 1));
  return value;
}

static inline struct vmm_stats stats_of(vmm_arena* arena, vmm_tags tags) {
  struct vmm_stats stats = {.struct_size = sizeof stats};
  OK(vmm_stats(arena, tags, &stats));
  return stats;
}

/* Runs `test` with each `backend` that there is, and then `at_last` unless that is null. */
static inline int test_on_each_backend(void (*test)(void), void (*at_last)(void)) {
  int gpus = 0;
  OK(vmm_gpu_count(&gpus));
  backend = VMM_HOST;
  test();
  if (gpus > 0) {
    backend = VMM_GPU;
    test();
  }
  if (at_last != NULL) at_last();
  printf("passed on host%s%s\n", gpus > 0 ? " and " : "", gpus > 0 ? vmm_built_backend() : "");
  return 0;
}

#endif
