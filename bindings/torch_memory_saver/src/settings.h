#pragma once

/* The settings of the process and of each thread. They start as the environment has them. */

#include <stdatomic.h>
#include <strings.h>

#include "paths.h"

/* A thread's settings. */
struct Region {
  const char *tag, *backend; /* Interned. */
  bool is_inside, cpu_backup, disk_backup;
  /* Whoever made these settings keeps PyTorch's tensors out of its default pool meanwhile. */
  bool has_own_pools;
};

enum Backup { no_backup, cpu_backup, disk_backup };

static enum Backup backup_of(const struct Region* region) {
  return region->disk_backup ? disk_backup : region->cpu_backup ? cpu_backup : no_backup;
}

static struct Settings {
  /* What every thread starts with. If that is inside, the whole process is pausable. */
  struct Region initial;
  bool detect_and_pack, renew_addresses;
  /* Names a variable that makes no sense, or is empty. Nothing is allocated in a region then, since
   * a guess could discard data that was meant to be kept. */
  char problem[200];
  atomic_bool retain;
  _Atomic(const char*) directory; /* Absolute, or null. */
} process_settings;               /* Use `settings()`. */

static const char* variable(const char* name) {
  const char* value = getenv(name); /* NOLINT(concurrency-mt-unsafe) */
  return value != NULL && *value != '\0' ? value : NULL;
}

/* One that makes no sense counts as set, so that it leads to a refusal and is not ignored. */
static bool flag(const char* name) {
  static const char* const words[][2] = {
      {"0", "1"}, {"false", "true"}, {"no", "yes"}, {"off", "on"}};
  const char* value = variable(name);
  char word[8];
  char extra = 0;
  /* A value from a file may have spaces or a carriage return around it. */
  const int count = value != NULL ? sscanf(value, "%7s %c", word, &extra) : EOF;
  if (count == EOF) return false;
  for (size_t i = 0; count == 1 && i < sizeof words / sizeof *words; ++i) {
    if (strcasecmp(word, words[i][0]) == 0) return false;
    if (strcasecmp(word, words[i][1]) == 0) return true;
  }
  snprintf(process_settings.problem, sizeof process_settings.problem,
           "%s is \"%.60s\", not 1, 0, true, false, yes, no, on or off", name, value);
  return true;
}

static void read_environment(void) {
  process_settings.initial =
      (struct Region){.tag = "default",
                      .backend = intern(variable("TMS_INIT_CPU_BACKUP_BACKEND"), "pinned"),
                      .is_inside = flag("TMS_INIT_ENABLE"),
                      .cpu_backup = flag("TMS_INIT_ENABLE_CPU_BACKUP"),
                      .disk_backup = flag("TMS_INIT_ENABLE_DISK_BACKUP")};
  process_settings.detect_and_pack = flag("VMM_DETECT_AND_PACK");
  process_settings.renew_addresses = flag("VMM_RENEW_ADDRESSES");
  process_settings.retain = flag("TMS_RETAIN_CPU_BACKUP");
  process_settings.directory = absolute_path(variable("TMS_DISK_BACKUP_DIR"));
}

static struct Settings* settings(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_environment);
  return &process_settings;
}

static bool is_whole_process(void) { return settings()->initial.is_inside; }

static struct Region* thread_region(void) {
  static _Thread_local struct Region region;
  if (region.tag == NULL) region = settings()->initial;
  return &region;
}
