#ifndef PRELOAD_H
#define PRELOAD_H

#include <vmm.h>

#define EXPORT __attribute__((visibility("default")))

/* libraries.c */

#define VMM_FUNCTIONS(X) \
  X(process_arena);      \
  X(allocate);           \
  X(deallocate);         \
  X(find);               \
  X(configure);          \
  X(set_margin);         \
  X(pause);              \
  X(resume);             \
  X(is_paused);          \
  X(view_backup);        \
  X(throw_last_error)

struct Library {
#define X(name) __typeof__(vmm_##name)* name /* NOLINT(bugprone-macro-parentheses) */
  VMM_FUNCTIONS(X);
#undef X
};

/* libvmm.so, loaded at first use. Null if it is not there. */
const struct Library* library(void);

enum Vendor { cuda, hip };

struct Runtime {
  int (*malloc)(void** data, size_t size);
  int (*free)(void* data);
  int (*get_device)(int* device);
};

/* The runtime that the process has loaded. Null if there is none yet. */
const struct Runtime* runtime(enum Vendor vendor);

/* settings.c */

enum Backup { no_backup, cpu_backup, disk_backup };

struct Region {
  bool inside;
  const char* tag; /* Lasts as long as the process. */
  enum Backup backup;
};

struct Region current_region(void);
/* Whether every thread starts inside a region. */
bool is_whole_process(void);
size_t margin_bytes(void);
bool renews_addresses(void);
vmm_tag_options options_for(enum Backup backup);

/* tags.c */

vmm_status allocate_in(struct Region region, int device, size_t size, void** data);
/* The arena that `data` came from; null for a foreign pointer. */
vmm_arena* owner_of(const void* data);

#endif
