#pragma once

/* A thread-safe set of address ranges that do not overlap. It does not own them. */

#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct Range {
  uintptr_t begin, end;
};

struct Ranges {
  pthread_mutex_t mutex;
  void* tree;
  atomic_size_t count; /* So that there is no lock to take while there are none. */
};

static int compare_ranges(const void* left, const void* right) {
  const struct Range* a = left;
  const struct Range* b = right;
  return a->end <= b->begin ? -1 : b->end <= a->begin ? 1 : 0;
}

static bool add_range(struct Ranges* ranges, struct Range* range) {
  pthread_mutex_lock(&ranges->mutex);
  struct Range* const* node = tsearch(range, &ranges->tree, compare_ranges);
  const bool is_added = node != NULL && *node == range;
  if (is_added) ++ranges->count;
  pthread_mutex_unlock(&ranges->mutex);
  return is_added;
}

/* Null if there is none. */
static struct Range* range_around(struct Ranges* ranges, const void* data) {
  if (ranges->count == 0) return NULL;
  const struct Range byte = {(uintptr_t)data, (uintptr_t)data + 1};
  pthread_mutex_lock(&ranges->mutex);
  struct Range* const* node = tfind(&byte, &ranges->tree, compare_ranges);
  struct Range* range = node != NULL ? *node : NULL;
  pthread_mutex_unlock(&ranges->mutex);
  return range;
}

static void remove_range(struct Ranges* ranges, const struct Range* range) {
  pthread_mutex_lock(&ranges->mutex);
  tdelete(range, &ranges->tree, compare_ranges);
  --ranges->count;
  pthread_mutex_unlock(&ranges->mutex);
}
