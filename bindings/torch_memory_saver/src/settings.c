/* What the tms_set functions have chosen. Each setting starts as the environment has it. */

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "preload.h"

static struct Process {
  atomic_bool retain;
  _Atomic(const char*) directory;
} process_settings;

static void start_process(void) {
  process_settings.retain = environment()->retain;
  process_settings.directory = environment()->directory;
}

static struct Process* process(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_process);
  return &process_settings;
}

struct Region initial_region(void) {
  return (struct Region){.tag = "default",
                         .backend = environment()->backend,
                         .inside = environment()->whole_process,
                         .cpu = environment()->cpu_backup,
                         .disk = environment()->disk_backup};
}

static struct Region* thread(void) {
  static _Thread_local struct Region own;
  if (own.tag == NULL) own = initial_region();
  return &own;
}

const struct Region* current_region(void) { return thread(); }

enum Backup backup_of(const struct Region* region) {
  return region->disk ? disk_backup : region->cpu ? cpu_backup : no_backup;
}

vmm_tag_options options_for(enum Backup backup) {
  const bool compact = backup != no_backup && environment()->detect_and_pack;
  return (vmm_tag_options){
      .struct_size = sizeof(vmm_tag_options),
      .contents = backup == no_backup ? VMM_CONTENTS_DISCARD : VMM_CONTENTS_KEEP,
      .storage = backup == disk_backup ? VMM_STORAGE_DISK : VMM_STORAGE_HOST,
      .retain = backup == cpu_backup && process()->retain,
      .detect_changes = compact,
      .pack = compact,
      .directory = backup == disk_backup ? process()->directory : NULL};
}

EXPORT bool tms_get_interesting_region(void) { return thread()->inside; }
EXPORT void tms_set_interesting_region(bool inside) { thread()->inside = inside; }

EXPORT const char* tms_get_current_tag(void) { return thread()->tag; }
EXPORT void tms_set_current_tag(const char* tag) { thread()->tag = intern(tag, "default"); }

EXPORT bool tms_get_enable_cpu_backup(void) { return thread()->cpu; }
EXPORT void tms_set_enable_cpu_backup(bool enable) { thread()->cpu = enable; }

EXPORT bool tms_get_enable_disk_backup(void) { return thread()->disk; }
EXPORT void tms_set_enable_disk_backup(bool enable) { thread()->disk = enable; }

EXPORT const char* tms_get_cpu_backup_backend(void) { return thread()->backend; }
EXPORT void tms_set_cpu_backup_backend(const char* name) {
  thread()->backend = intern(name, "pinned");
}

EXPORT bool tms_get_retain_cpu_backup(void) { return process()->retain; }
EXPORT void tms_set_retain_cpu_backup(bool retain) { process()->retain = retain; }

EXPORT void tms_set_disk_backup_dir(const char* path) {
  process()->directory = absolute_path(path);
}

/* The rest is for the Python package, which keeps a thread's settings as opaque bytes. */

EXPORT const char* tms_vmm_disk_backup_dir(void) { return process()->directory; }

EXPORT size_t tms_vmm_settings_size(void) { return sizeof(struct Region); }

/* A null `tag` means this thread's settings, outside their region. A null `backend` stays. */
EXPORT void tms_vmm_make_settings(void* settings, const char* tag, bool cpu, bool disk,
                                  const char* backend) {
  struct Region made = *thread();
  made.inside = false;
  made.is_with_block = true;
  if (tag != NULL) {
    made = (struct Region){
        intern(tag, "default"), intern(backend, made.backend), true, cpu, disk, true};
  }
  memcpy(settings, &made, sizeof made);
}

EXPORT void tms_vmm_exchange_settings(void* settings) {
  const struct Region before = *thread();
  memcpy(thread(), settings, sizeof before);
  memcpy(settings, &before, sizeof before);
}
