#pragma once

/* Tags and paths that last as long as the process, and the directory for backups. */

#include <limits.h>
#include <pthread.h>
#include <search.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int compare_texts(const void* left, const void* right) { return strcmp(left, right); }

/* A lasting copy, which equal texts share. `otherwise` for null, and if there is no memory. */
static const char* intern(const char* text, const char* otherwise) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static void* texts;
  char* copy = text != NULL ? strdup(text) : NULL;
  if (copy == NULL) return otherwise;
  pthread_mutex_lock(&mutex);
  const char* const* node = tsearch(copy, &texts, compare_texts);
  const char* lasting = node != NULL ? *node : otherwise;
  pthread_mutex_unlock(&mutex);
  if (lasting != copy) free(copy);
  return lasting;
}

/* Expands a leading `~`, and puts the working directory before a relative path. */
static const char* absolute_path(const char* path) {
  if (path == NULL || *path == '\0') return NULL;
  const char* home = getenv("HOME"); /* NOLINT(concurrency-mt-unsafe) */
  char folder[PATH_MAX];
  char* joined = NULL;
  int length = -1;
  if (home != NULL && path[0] == '~' && (path[1] == '/' || path[1] == '\0')) {
    length = asprintf(&joined, "%s%s", home, path + 1);
  } else if (path[0] != '/' && getcwd(folder, sizeof folder) != NULL) {
    length = asprintf(&joined, "%s/%s", folder, path);
  }
  if (length < 0) return intern(path, NULL);
  const char* lasting = intern(joined, NULL);
  free(joined);
  return lasting;
}

/* Returns whether it is a directory that can be written to, afterwards. */
static bool make_directories(const char* path) {
  char prefix[PATH_MAX];
  for (size_t end = 1; end <= strlen(path); ++end) {
    if (path[end] != '/' && path[end] != '\0') continue;
    snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
    mkdir(prefix, 0777); /* Most exist already. */
  }
  struct stat status;
  return stat(path, &status) == 0 && S_ISDIR(status.st_mode) && access(path, W_OK | X_OK) == 0;
}
