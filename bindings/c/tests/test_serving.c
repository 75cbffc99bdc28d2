/* Residencies, groups, and growable, shared and moved buffers. It runs on the host, and again on
 * the GPU if there is one. */

#include <sys/socket.h>
#include <unistd.h>

#include "support.h"

static int cancel(void* user) {
  ++*(int*)user;
  return 7;
}

static void models_take_turns_under_a_quota(void) {
  vmm_quota* quota = NULL;
  OK(vmm_quota_create(4 * MIB, NULL, &quota));
  vmm_arena* arena = open_arena(quota);
  vmm_residency* residency = NULL;
  OK(vmm_residency_create(arena, &residency));
  OK(vmm_model_add(residency, "a", VMM_TAGS("a"), NULL));
  OK(vmm_model_add(residency, "b", VMM_TAGS("b", "b/kv"), NULL));
  CHECK(vmm_model_add(residency, NULL, VMM_TAGS("c"), NULL) == VMM_INVALID_ARGUMENT);
  vmm_lease* lease = NULL;
  OK(vmm_acquire(residency, "a", NULL, &lease));
  void* a = filled(arena, "a", 4 * MIB, 1);
  vmm_lease_end(lease);
  OK(vmm_acquire(residency, "b", NULL, &lease));
  void* b = filled(arena, "b", 4 * MIB, 2);

  vmm_lease* other = NULL;
  int calls = 0;
  const vmm_acquire_options hurried = {.struct_size = sizeof hurried, .has_timeout = true};
  const vmm_acquire_options cancelled = {
      .struct_size = sizeof cancelled, .check_cancelled = cancel, .user = &calls};
  CHECK(vmm_acquire(residency, "a", &hurried, &other) == VMM_TIMED_OUT);
  CHECK(vmm_acquire(residency, "a", &cancelled, &other) == VMM_CANCELLED && calls == 1);
  CHECK(vmm_model_sleep(residency, "b") == VMM_INVALID_STATE);
  OK(vmm_lease_end_after(lease, NULL));

  const vmm_range first = {a, VMM_UNLIMITED};
  const vmm_acquire_options streamed = {
      .struct_size = sizeof streamed, .streamed = true, .order = &first, .order_count = 1};
  OK(vmm_acquire(residency, "a", &streamed, &lease));
  OK(vmm_lease_block(lease, NULL, a, 1));
  CHECK(byte_at(arena, a, 0) == 1);
  OK(vmm_lease_wait(lease));
  struct vmm_model_stats stats = {.struct_size = sizeof stats};
  OK(vmm_model_stats(residency, "a", &stats));
  CHECK(stats.is_awake && stats.leases == 1 && stats.wakes == 1 && stats.timeouts == 1);
  CHECK(stats.loaded_bytes == 4 * MIB && stats.saved_bytes == 4 * MIB);
  vmm_lease_end(lease);

  const vmm_model_options pinned = {.struct_size = sizeof pinned, .pinned = true};
  OK(vmm_model_configure(residency, "a", &pinned));
  CHECK(vmm_acquire(residency, "b", NULL, &lease) == VMM_OUT_OF_MEMORY);
  size_t released = 1;
  OK(vmm_residency_make_room(residency, VMM_UNLIMITED, &released));
  CHECK(released == 0);
  const char* const with_unknown[] = {"a", "c", NULL};
  CHECK(vmm_models_sleep(residency, with_unknown) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_models_prefetch(residency, with_unknown) == VMM_INVALID_ARGUMENT);
  OK(vmm_model_sleep(residency, "a"));
  OK(vmm_model_remove(residency, "a"));
  OK(vmm_model_prefetch(residency, "b"));
  OK(vmm_acquire(residency, "b", NULL, &lease));
  char** names = NULL;
  OK(vmm_list_models(residency, &names));
  CHECK(strcmp(names[0], "b") == 0 && names[1] == NULL);
  vmm_names_destroy(names);
  vmm_residency_destroy(residency);
  CHECK(byte_at(arena, b, 0) == 2);
  vmm_lease_end(lease);
  vmm_arena_destroy(arena);
  vmm_quota_destroy(quota);
}

static void a_group_changes_all_or_none(void) {
  vmm_arena* arenas[] = {open_arena(NULL), open_arena(NULL)};
  void* data[] = {filled(arenas[0], "a", 2 * MIB, 1), filled(arenas[1], "a", 4 * MIB, 2)};
  vmm_group* group = NULL;
  OK(vmm_group_create(arenas, 2, &group));
  vmm_report reports[2] = {{.struct_size = sizeof *reports}};
  OK(vmm_group_pause(group, VMM_ALL_TAGS, NULL, reports));
  CHECK(reports[0].released_bytes == 2 * MIB && reports[1].released_bytes == 4 * MIB);

  OK(vmm_set_limit(arenas[1], "a", 0));
  CHECK(vmm_group_resume(group, VMM_TAGS("a"), NULL) == VMM_OUT_OF_MEMORY);
  CHECK(stats_of(arenas[0], VMM_ALL_TAGS).resident_bytes == 0);
  OK(vmm_set_limit(arenas[1], "a", VMM_UNLIMITED));
  OK(vmm_group_swap(group, VMM_ALL_TAGS, VMM_TAGS("a"), NULL, NULL));
  vmm_group_destroy(group);
  for (int i = 0; i < 2; ++i) {
    CHECK(byte_at(arenas[i], data[i], 0) == i + 1);
    vmm_arena_destroy(arenas[i]);
  }
}

static void a_growable_buffer_grows_aliases_and_shrinks(void) {
  vmm_arena* arena = open_arena(NULL);
  vmm_growable* cache = NULL;
  OK(vmm_growable_create(arena, 64 * MIB, 0, "kv", &cache));
  OK(vmm_growable_resize(cache, 3 * MIB, VMM_WAIT_DEVICE));
  OK(vmm_growable_commit(cache, 10 * MIB, 1));
  vmm_growable_info info = {.struct_size = sizeof info};
  OK(vmm_growable_describe(cache, &info));
  CHECK(info.size == 3 * MIB && info.capacity == 64 * MIB && info.committed_bytes == 6 * MIB);
  OK(vmm_fill(arena, info.data, 5, info.size));
  OK(vmm_growable_alias(cache, 20 * MIB, cache, 0, info.page_size, VMM_WAIT_DEVICE));
  CHECK(byte_at(arena, info.data, 20 * MIB) == 5);
  OK(vmm_growable_decommit(cache, 10 * MIB, 2 * MIB, VMM_WAIT_NONE));
  CHECK(stats_of(arena, VMM_TAGS("kv")).resident_bytes == 4 * MIB);
  OK(vmm_growable_commit_ahead(cache, 2 * MIB));
  CHECK(vmm_growable_resize(cache, 65 * MIB, VMM_WAIT_DEVICE) == VMM_INVALID_ARGUMENT);
  vmm_growable_destroy(cache);
  vmm_arena_destroy(arena);
}

static void a_shared_buffer_pauses_while_its_import_is_unmapped(void) {
  vmm_arena* arena = open_arena(NULL);
  OK(vmm_set_properties(arena, "shared", VMM_PROPERTY_SHAREABLE));
  void* data = filled(arena, "shared", 100, 3);
  int sockets[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
  vmm_import* imported = NULL;
  OK(vmm_export_buffer(arena, data, sockets[0]));
  OK(vmm_import_buffer(arena, sockets[1], VMM_ACCESS_READ, &imported));
  void* address = vmm_import_data(imported);
  CHECK(vmm_import_size(imported) == 100);
  CHECK(vmm_pause(arena, VMM_ALL_TAGS, NULL) == VMM_INVALID_STATE);
  CHECK(vmm_import_remap(imported, sockets[1]) == VMM_INVALID_STATE);

  OK(vmm_import_unmap(imported));
  OK(vmm_pause(arena, VMM_ALL_TAGS, NULL));
  OK(vmm_resume(arena, VMM_ALL_TAGS, NULL));
  OK(vmm_export_buffer(arena, data, sockets[0]));
  OK(vmm_import_remap(imported, sockets[1]));
  CHECK(byte_at(arena, address, 99) == 3);
  vmm_import_destroy(imported);
  close(sockets[0]);
  close(sockets[1]);
  vmm_arena_destroy(arena);
}

static void a_buffer_is_aligned_and_moved_to_a_tag_that_is_updated(void) {
  vmm_arena* arena = open_arena(NULL);
  void* aligned = NULL;
  filled(arena, "small", 1, 0);
  OK(vmm_allocate_aligned(arena, 1, 4096, "small", &aligned));
  CHECK((uintptr_t)aligned % 4096 == 0);
  void* data = filled(arena, "from", 2 * MIB, 1);
  OK(vmm_move_buffer(arena, data, "to"));
  OK(vmm_remove_tag(arena, "from"));
  char** names = NULL;
  OK(vmm_list_tags(arena, &names));
  CHECK(strcmp(names[0], "small") == 0 && strcmp(names[1], "to") == 0 && names[2] == NULL);
  vmm_names_destroy(names);

  int calls = 0;
  const vmm_tag_options first = {.struct_size = sizeof first, .contents = VMM_CONTENTS_POISON};
  const vmm_tag_options second = {
      .struct_size = sizeof second, .after_remap = cancel, .user = &calls};
  OK(vmm_configure(arena, "to", &first));
  OK(vmm_update(arena, "to", &second, VMM_OPTION_AFTER_REMAP));
  CHECK(vmm_update(arena, "to", &second, 2 * VMM_OPTION_OVERFLOW) == VMM_INVALID_ARGUMENT);
  OK(vmm_pause(arena, VMM_TAGS("to"), NULL));
  CHECK(vmm_resume(arena, VMM_TAGS("to"), NULL) == VMM_CANCELLED && calls == 1);
  CHECK(byte_at(arena, data, 0) == 0xff);
  vmm_arena_destroy(arena);
}

typedef struct HookCounts {
  int calls, releases;
} HookCounts;

static int count_call_for_kv(vmm_tags tags, void* user) {
  CHECK(strcmp(tags[0], "kv") == 0 && tags[1] == NULL);
  ++((HookCounts*)user)->calls;
  return 0;
}

static void count_release(void* user) { ++((HookCounts*)user)->releases; }

static void an_arena_has_hooks_and_gives_its_options(void) {
  vmm_arena* arena = open_arena(NULL);
  filled(arena, "kv", 1, 0);
  HookCounts counts = {0, 0};
  const vmm_arena_hooks hooks = {.struct_size = sizeof hooks,
                                 .before_unmap = count_call_for_kv,
                                 .after_change = count_call_for_kv,
                                 .release = count_release,
                                 .user = &counts};
  OK(vmm_set_hooks(arena, &hooks));
  OK(vmm_pause(arena, VMM_ALL_TAGS, NULL));
  CHECK(counts.calls == 2 && counts.releases == 0);
  OK(vmm_set_hooks(arena, NULL));
  OK(vmm_resume(arena, VMM_ALL_TAGS, NULL));
  CHECK(counts.calls == 2 && counts.releases == 1);
  CHECK(vmm_set_hooks(NULL, &hooks) == VMM_INVALID_ARGUMENT && counts.releases == 2);

  const vmm_tag_options given = {
      .struct_size = sizeof given, .contents = VMM_CONTENTS_ZERO, .retain = true};
  vmm_tag_options present = {.struct_size = sizeof present};
  OK(vmm_configure(arena, "kv", &given));
  OK(vmm_get_options(arena, "kv", &present));
  CHECK(present.contents == VMM_CONTENTS_ZERO && present.retain && !present.pack);
  CHECK(strcmp(present.directory, "/var/tmp") == 0);
  vmm_arena_destroy(arena);
}

static void run_tests(void) {
  models_take_turns_under_a_quota();
  a_group_changes_all_or_none();
  a_growable_buffer_grows_aliases_and_shrinks();
  a_shared_buffer_pauses_while_its_import_is_unmapped();
  a_buffer_is_aligned_and_moved_to_a_tag_that_is_updated();
  an_arena_has_hooks_and_gives_its_options();
}

int main(void) { return test_on_each_backend(run_tests, NULL); }
