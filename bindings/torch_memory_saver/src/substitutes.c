/* Substitutes are the plain memory that a whole process is given while its tag is paused. PyTorch
 * caches them beside pausable memory, and has to be kept from using them for later tensors. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "preload.h"

struct Substitute {
  struct Substitute* next;
  uintptr_t begin;
  size_t size;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct Substitute* substitutes;
static atomic_size_t substitute_count; /* So that there is no lock to take while there are none. */

void add_substitute(const void* data, size_t size) {
  struct Substitute* added = malloc(sizeof *added);
  if (added == NULL) return;
  pthread_mutex_lock(&mutex);
  *added = (struct Substitute){substitutes, (uintptr_t)data, size};
  substitutes = added;
  ++substitute_count;
  pthread_mutex_unlock(&mutex);
}

/* The link to the substitute around `data`, or else to the list's end. The mutex is held. */
static struct Substitute** link_to(const void* data) {
  struct Substitute** link = &substitutes;
  while (*link != NULL && (uintptr_t)data - (*link)->begin >= (*link)->size) link = &(*link)->next;
  return link;
}

void forget_substitute(const void* data) {
  if (substitute_count == 0) return;
  pthread_mutex_lock(&mutex);
  struct Substitute** link = link_to(data);
  struct Substitute* found = *link;
  if (found != NULL) {
    *link = found->next;
    --substitute_count;
  }
  pthread_mutex_unlock(&mutex);
  free(found);
}

/* For the Python package: whether `data` is in a substitute although this thread could now be given
 * pausable memory. */
EXPORT bool tms_vmm_is_needless_substitute(int device, const void* data) {
  if (substitute_count == 0 || !current_region()->inside) return false;
  pthread_mutex_lock(&mutex);
  const bool is_substitute = *link_to(data) != NULL;
  pthread_mutex_unlock(&mutex);
  struct Part* part = NULL;
  return is_substitute && find_part(current_region(), device, &part) == VMM_OK && is_resident(part);
}
