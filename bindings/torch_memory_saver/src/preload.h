#ifndef PRELOAD_H
#define PRELOAD_H

#include <stdatomic.h>
#include <vmm.h>

#define EXPORT __attribute__((visibility("default")))

/* interpose.c */

/* The CUDA driver and both runtimes agree on these. */
enum {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  illegal_state = 401,
  not_supported = 801,
  unknown = 999
};

int code_of(vmm_status status);

/* libraries.c */

#define VMM_FUNCTIONS(X)   \
  X(process_arena);        \
  X(allocate);             \
  X(deallocate);           \
  X(find);                 \
  X(growable_create);      \
  X(growable_destroy);     \
  X(growable_describe);    \
  X(growable_commit);      \
  X(growable_decommit);    \
  X(set_access);           \
  X(update);               \
  X(set_properties);       \
  X(supported_properties); \
  X(set_margin);           \
  X(get_margin);           \
  X(pause);                \
  X(resume);               \
  X(group_create);         \
  X(group_destroy);        \
  X(group_pause);          \
  X(group_resume);         \
  X(is_paused);            \
  X(drop_backups);         \
  X(view_retained_backup)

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
  /* Null for HIP, and before CUDA 12.5. */
  int (*get_entry_point)(const char* name, void** function, unsigned version,
                         unsigned long long flags, void* result);
};

/* The runtime that the process has loaded. Null if there is none yet. */
const struct Runtime* runtime(enum Vendor vendor);

/* environment.c */

struct Environment {
  bool whole_process; /* Every thread starts inside a region. */
  bool cpu_backup, disk_backup, retain;
  bool detect_and_pack, renew_addresses;
  const char* backend;
  const char* directory; /* Absolute, or null. */
  /* Names a variable that makes no sense, or is null. Nothing is allocated in a region then, since
   * a guess could discard data that was meant to be kept. */
  const char* problem;
};

/* Read at first use. */
const struct Environment* environment(void);

/* paths.c. Texts that these return last as long as the process. */

/* A copy; equal texts share one. `otherwise` for null, and if there is no memory. */
const char* intern(const char* text, const char* otherwise);
/* Expands a leading `~`, and puts the working directory before a relative path. */
const char* absolute_path(const char* path);
/* Returns whether it is a directory that can be written to, afterwards. */
bool make_directories(const char* path);

/* settings.c */

enum Backup { no_backup, cpu_backup, disk_backup };

/* A thread's settings. */
struct Region {
  const char* tag; /* Lasts as long as the process, as does `backend`. */
  const char* backend;
  bool inside, cpu, disk;
  bool is_with_block; /* They are those of a `with` block of the Python package. */
};

/* What every thread starts with. */
struct Region initial_region(void);
const struct Region* current_region(void);
enum Backup backup_of(const struct Region* region);
vmm_tag_options options_for(enum Backup backup);

/* parts.c */

enum { most_devices = 128 };

/* The pages that PyTorch has created for an expandable segment, and has not mapped yet. */
struct UnmappedPages {
  vmm_growable* buffer;
  size_t count, end;
};

/* A tag here may mix kinds of backup, and one in vmm may not. So each tag has up to three parts on
 * a device, which are vmm's tags "<tag>/discard", "<tag>/cpu" and "<tag>/disk". */
struct Part {
  struct Part* next;
  const char* tag;
  enum Backup backup;
  int device;
  vmm_arena* arena;
  atomic_bool has_mmap_backend;
  atomic_int changes; /* The pauses and resumes of it that are under way. */
  /* The process's settings as the tag was last given them. */
  atomic_bool retain;
  _Atomic(const char*) directory;
  /* These two are for expandable.c, under the lock of PyTorch's allocator for the device. */
  struct UnmappedPages unmapped;
  bool has_peer[most_devices];
  char name[];
};

/* The newest. Parts are never removed, and there are none until libvmm is loaded. */
struct Part* first_part(void);
/* Makes it if there is none. */
vmm_status find_part(const struct Region* region, int device, struct Part** found);
/* Null for a foreign pointer. */
const struct Part* part_around(const void* data);
/* False while it is paused, or being paused or resumed. */
bool is_resident(const struct Part* part);
/* Gives it those of the process's settings that have changed. Its other options stay, since the
 * program may have set them through vmm. */
vmm_status pass_on_settings(struct Part* part);
/* What `set_memory_margin_bytes` was given. */
size_t margin_bytes(void);

/* expandable.c */

/* `function` is the driver's function of that name, which `caller` has looked up. It may be
 * replaced. */
void intercept_for_expandable_segments(const void* caller, const char* name, void** function);

/* substitutes.c */

void add_substitute(const void* data, size_t size);
/* Does nothing for other memory. */
void forget_substitute(const void* data);

#endif
