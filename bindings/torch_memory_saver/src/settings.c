/* What the environment and the tms_set functions have chosen. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "preload.h"

/* A lasting copy, so that no thread or getter is left with a freed string. */
static const char* intern(const char* text, const char* otherwise) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static struct Text {
    struct Text* next;
    char text[];
  }* texts;
  if (text == NULL) return otherwise;
  pthread_mutex_lock(&mutex);
  struct Text* known = texts;
  while (known != NULL && strcmp(known->text, text) != 0) known = known->next;
  if (known == NULL) {
    const size_t size = strlen(text) + 1;
    known = malloc(sizeof *known + size);
    if (known != NULL) {
      memcpy(known->text, text, size);
      known->next = texts;
      texts = known;
    }
  }
  pthread_mutex_unlock(&mutex);
  return known != NULL ? known->text : otherwise;
}

static const char* variable(const char* name) {
  const char* value = getenv(name); /* NOLINT(concurrency-mt-unsafe) */
  return value != NULL && *value != '\0' ? value : NULL;
}

static bool flag(const char* name) {
  const char* value = variable(name);
  return value != NULL && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                           strcasecmp(value, "yes") == 0);
}

static struct Process {
  bool whole;
  bool detect_and_pack;
  bool renew_addresses;
  atomic_bool retain;
  atomic_size_t margin;
  _Atomic(const char*) directory;
} process_settings;

static void read_process(void) {
  process_settings.whole = flag("TMS_INIT_ENABLE");
  process_settings.detect_and_pack = flag("VMM_DETECT_AND_PACK");
  process_settings.renew_addresses = flag("VMM_RENEW_ADDRESSES");
  process_settings.retain = flag("TMS_RETAIN_CPU_BACKUP");
  process_settings.directory = intern(variable("TMS_DISK_BACKUP_DIR"), NULL);
}

static struct Process* process(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_process);
  return &process_settings;
}

struct Thread {
  const char* tag; /* Null until the thread's first call. */
  const char* backend;
  bool inside, cpu, disk;
};

static struct Thread* thread(void) {
  static _Thread_local struct Thread own;
  if (own.tag == NULL) {
    own = (struct Thread){.tag = "default",
                          .backend = intern(variable("TMS_INIT_CPU_BACKUP_BACKEND"), "pinned"),
                          .inside = flag("TMS_INIT_ENABLE"),
                          .cpu = flag("TMS_INIT_ENABLE_CPU_BACKUP"),
                          .disk = flag("TMS_INIT_ENABLE_DISK_BACKUP")};
  }
  return &own;
}

struct Region current_region(void) {
  const struct Thread* own = thread();
  return (struct Region){own->inside, own->tag,
                         own->disk  ? disk_backup
                         : own->cpu ? cpu_backup
                                    : no_backup};
}

bool is_whole_process(void) { return process()->whole; }

size_t margin_bytes(void) { return process()->margin; }

bool renews_addresses(void) { return process()->renew_addresses; }

vmm_tag_options options_for(enum Backup backup) {
  const bool compact = backup != no_backup && process()->detect_and_pack;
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

/* Only remembered: vmm's backups are pinned, and go back to the system as mapped ones do. */
EXPORT const char* tms_get_cpu_backup_backend(void) { return thread()->backend; }
EXPORT void tms_set_cpu_backup_backend(const char* name) {
  thread()->backend = intern(name, "pinned");
}

EXPORT bool tms_get_retain_cpu_backup(void) { return process()->retain; }
EXPORT void tms_set_retain_cpu_backup(bool retain) { process()->retain = retain; }

EXPORT void tms_set_disk_backup_dir(const char* path) { process()->directory = intern(path, NULL); }

EXPORT void set_memory_margin_bytes(uint64_t bytes) { process()->margin = bytes; }
