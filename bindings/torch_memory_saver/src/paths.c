/* Lasting texts, and the directory for backups. */

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "preload.h"

const char* intern(const char* text, const char* otherwise) {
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

const char* absolute_path(const char* path) {
  if (path == NULL || *path == '\0') return NULL;
  char folder[PATH_MAX];
  const char* home = getenv("HOME"); /* NOLINT(concurrency-mt-unsafe) */
  const bool in_home = home != NULL && path[0] == '~' && (path[1] == '/' || path[1] == '\0');
  char* joined = NULL;
  int length = -1;
  if (in_home) {
    length = asprintf(&joined, "%s%s", home, path + 1);
  } else if (path[0] != '/' && getcwd(folder, sizeof folder) != NULL) {
    length = asprintf(&joined, "%s/%s", folder, path);
  }
  if (length < 0) return intern(path, NULL);
  const char* lasting = intern(joined, NULL);
  free(joined);
  return lasting;
}

bool make_directories(const char* path) {
  char prefix[PATH_MAX];
  for (size_t end = 1; end <= strlen(path); ++end) {
    if (path[end] != '/' && path[end] != '\0') continue;
    snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
    mkdir(prefix, 0777); /* Most exist already. */
  }
  struct stat status;
  return stat(path, &status) == 0 && S_ISDIR(status.st_mode) && access(path, W_OK | X_OK) == 0;
}
