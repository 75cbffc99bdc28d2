/* The environment variables. */

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "preload.h"

static struct Environment variables;

static const char* variable(const char* name) {
  const char* value = getenv(name); /* NOLINT(concurrency-mt-unsafe) */
  return value != NULL && *value != '\0' ? value : NULL;
}

/* A value from a file may have spaces or a carriage return around it. */
static bool is_one_of(const char* value, const char* const* words) {
  while (isspace((unsigned char)*value)) ++value;
  size_t length = strlen(value);
  while (length > 0 && isspace((unsigned char)value[length - 1])) --length;
  for (; *words != NULL; ++words) {
    if (strlen(*words) == length && strncasecmp(value, *words, length) == 0) return true;
  }
  return false;
}

/* One that makes no sense counts as set, so that it leads to a refusal and is not ignored. */
static bool flag(const char* name) {
  static const char* const true_words[] = {"1", "true", "yes", "on", NULL};
  static const char* const false_words[] = {"0", "false", "no", "off", "", NULL};
  static char problem[200];
  const char* value = variable(name);
  if (value == NULL || is_one_of(value, false_words)) return false;
  if (!is_one_of(value, true_words)) {
    snprintf(problem, sizeof problem, "%s is \"%.60s\", not 1, 0, true, false, yes, no, on or off",
             name, value);
    variables.problem = problem;
  }
  return true;
}

static void read_variables(void) {
  variables.whole_process = flag("TMS_INIT_ENABLE");
  variables.cpu_backup = flag("TMS_INIT_ENABLE_CPU_BACKUP");
  variables.disk_backup = flag("TMS_INIT_ENABLE_DISK_BACKUP");
  variables.retain = flag("TMS_RETAIN_CPU_BACKUP");
  variables.detect_and_pack = flag("VMM_DETECT_AND_PACK");
  variables.renew_addresses = flag("VMM_RENEW_ADDRESSES");
  variables.backend = intern(variable("TMS_INIT_CPU_BACKUP_BACKEND"), "pinned");
  variables.directory = absolute_path(variable("TMS_DISK_BACKUP_DIR"));
}

const struct Environment* environment(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_variables);
  return &variables;
}

EXPORT const char* tms_vmm_environment_problem(void) { return environment()->problem; }
EXPORT bool tms_vmm_is_whole_process(void) { return environment()->whole_process; }
