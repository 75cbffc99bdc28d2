/* Runs on the host, and again on the GPU if there is one. */

#include "support.h"

static void each_kind_of_contents_comes_back(vmm_arena* arena) {
  const vmm_tag_options poison = {.struct_size = sizeof poison, .contents = VMM_CONTENTS_POISON};
  OK(vmm_configure(arena, "kv", &poison));
  void* weights = filled(arena, "weights", 8 * MIB, 1);
  void* kv = filled(arena, "kv", 4 * MIB, 2);
  OK(vmm_mark(arena, kv, 4, VMM_MARK_KEEP));

  vmm_report report = {.struct_size = sizeof report};
  OK(vmm_pause(arena, VMM_ALL_TAGS, &report));
  CHECK(report.released_bytes == 12 * MIB && report.kept_bytes == 8 * MIB + 4);
  CHECK(stats_of(arena, VMM_TAGS("kv")).paused_bytes == 4 * MIB);
  const void* view = NULL;
  OK(vmm_view_backup(arena, weights, 8 * MIB, &view));
  CHECK(view != NULL && *(const uint8_t*)view == 1);
  void* refused = NULL;
  CHECK(vmm_allocate(arena, 1, "kv", &refused) == VMM_INVALID_STATE);
  CHECK(strstr(vmm_last_error()->message, "\"kv\" is paused") != NULL);

  OK(vmm_resume(arena, VMM_TAGS("weights", "kv"), NULL));
  CHECK(byte_at(arena, weights, 8 * MIB - 1) == 1);
  CHECK(byte_at(arena, kv, 3) == 2 && byte_at(arena, kv, 4) == 0xff);
}

static bool has_kernels(vmm_arena* arena) {
  vmm_device_info device = {.struct_size = sizeof device};
  OK(vmm_device(arena, &device));
  return device.has_kernels;
}

static void the_kernels_are_built_in(vmm_arena* arena) {
  const vmm_tag_options options = {
      .struct_size = sizeof options, .detect_changes = true, .pack = true, .verify = true};
  if (!has_kernels(arena)) {
    CHECK(vmm_configure(arena, NULL, &options) == VMM_UNAVAILABLE);
    return;
  }
  OK(vmm_configure(arena, NULL, &options));
  void* data = filled(arena, NULL, 4 * MIB, 3);
  OK(vmm_fill(arena, data, 4, 1000));
  vmm_report report = {.struct_size = sizeof report};
  for (int cycle = 0; cycle < 2; ++cycle) {
    OK(vmm_pause(arena, VMM_ALL_TAGS, &report));
    CHECK(cycle == 0 ? report.saved_bytes < 3 * MIB : report.saved_bytes == 0);
    OK(vmm_resume(arena, VMM_ALL_TAGS, NULL));
  }
  CHECK(byte_at(arena, data, 999) == 4 && byte_at(arena, data, 1000) == 3);
}

static void stream_ordered_memory_is_cached_until_trimmed(vmm_arena* arena) {
  void* data = NULL;
  OK(vmm_allocate_async(arena, 4 * MIB, NULL, NULL, &data));
  OK(vmm_deallocate_async(arena, data, NULL));
  CHECK(stats_of(arena, VMM_ALL_TAGS).cached_bytes >= 4 * MIB);
  OK(vmm_synchronize(arena));
  OK(vmm_trim(arena, 0, NULL));
  CHECK(stats_of(arena, VMM_ALL_TAGS).resident_bytes == 0);
}

static int refuse(void* calls) { return ++*(int*)calls == 1 ? 42 : 0; }

static void a_callback_can_cancel_a_pause(vmm_arena* arena) {
  int calls = 0;
  const vmm_tag_options options = {
      .struct_size = sizeof options, .before_unmap = refuse, .user = &calls};
  OK(vmm_configure(arena, NULL, &options));
  void* data = filled(arena, NULL, MIB, 5);
  CHECK(vmm_pause(arena, VMM_ALL_TAGS, NULL) == VMM_CANCELLED && vmm_last_error()->code == 42);
  CHECK(byte_at(arena, data, 0) == 5);
  vmm_transfer* transfer = NULL;
  OK(vmm_pause_async(arena, VMM_ALL_TAGS, &transfer));
  OK(vmm_transfer_wait(transfer, NULL));
  vmm_transfer_destroy(transfer);
  CHECK(calls == 2 && stats_of(arena, VMM_ALL_TAGS).resident_bytes == 0);
}

static void a_struct_of_another_release_is_refused(vmm_arena* arena) {
  struct vmm_stats shorter = {.struct_size = sizeof shorter - sizeof(size_t), .live_buffers = 77};
  CHECK(vmm_stats(arena, VMM_ALL_TAGS, &shorter) == VMM_INVALID_ARGUMENT);
  CHECK(shorter.live_buffers == 77);
  const vmm_tag_options longer = {.struct_size = sizeof longer + sizeof(size_t)};
  CHECK(vmm_configure(arena, NULL, &longer) == VMM_INVALID_ARGUMENT);
  CHECK(strstr(vmm_last_error()->message, "vmm.h of release " VMM_HEADER_VERSION) != NULL);
}

static void copies_refuse_paused_memory(vmm_arena* arena) {
  void* data = filled(arena, "w", MIB, 6);
  uint8_t value = 0;
  OK(vmm_pause(arena, VMM_ALL_TAGS, NULL));
  CHECK(vmm_copy(arena, &value, data, 1) == VMM_INVALID_STATE);
  CHECK(vmm_fill(arena, data, 0, 1) == VMM_INVALID_STATE);
  vmm_deallocate_quietly(arena, data);
  CHECK(stats_of(arena, VMM_ALL_TAGS).live_buffers == 0);
}

static void count_begin(const char* name, void* counts) { ((int*)counts)[0] += name[0] != 0; }
static void count_end(void* counts) { ++((int*)counts)[1]; }

static void a_tracer_gets_its_user(void) {
  int counts[] = {0, 0};
  vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
  options.backend = backend;
  options.trace_begin = count_begin;
  options.trace_end = count_end;
  options.user = counts;
  vmm_arena* arena = NULL;
  OK(vmm_arena_create(0, &options, &arena));
  OK(vmm_pause(arena, VMM_ALL_TAGS, NULL));
  CHECK(counts[0] > 0 && counts[1] == counts[0]);
  vmm_arena_destroy(arena);
}

static void bad_arguments_are_refused(vmm_arena* arena) {
  void* data = NULL;
  vmm_report unsized = {0};
  vmm_tag_options options = {.struct_size = sizeof options};
  memset(&options.contents, 0x7f, sizeof options.contents);
  CHECK(vmm_allocate(NULL, 1, NULL, &data) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_allocate(arena, 1, NULL, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_allocate(arena, SIZE_MAX, NULL, &data) != VMM_OK);
  CHECK(vmm_deallocate(arena, &data) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_pause(arena, VMM_ALL_TAGS, &unsized) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_configure(arena, NULL, &options) == VMM_INVALID_ARGUMENT);
  CHECK(stats_of(arena, VMM_ALL_TAGS).live_buffers == 0);
}

static void a_swap_fits_a_quota_that_a_resume_does_not(void) {
  vmm_quota* quota = NULL;
  OK(vmm_quota_create(8 * MIB, NULL, &quota));
  vmm_arena* arena = open_arena(quota);
  vmm_quota_destroy(quota);
  void* first = filled(arena, "first", 8 * MIB, 7);
  OK(vmm_pause(arena, VMM_TAGS("first"), NULL));
  filled(arena, "second", 8 * MIB, 8);
  CHECK(vmm_resume(arena, VMM_TAGS("first"), NULL) == VMM_OUT_OF_MEMORY);
  CHECK(vmm_last_error()->resource == VMM_RESOURCE_QUOTA);
  OK(vmm_swap(arena, VMM_TAGS("second"), VMM_TAGS("first"), NULL));
  CHECK(byte_at(arena, first, 0) == 7);
  vmm_arena_destroy(arena);
}

static void hooks_allocate_in_the_arena_of_the_process(void) {
  vmm_arena_options options = VMM_ARENA_OPTIONS_INIT;
  options.backend = backend;
  vmm_arena* arena = NULL;
  OK(vmm_process_arena(0, &options, &arena));
  CHECK(vmm_process_arena(0, &options, &arena) == VMM_INVALID_STATE);
  OK(vmm_set_thread_tag(0, "torch"));
  OK(vmm_set_limit(arena, "torch", 2 * MIB));
  void* tensor = vmm_torch_malloc(2 * MIB, 0, NULL);
  void* array = vmm_cupy_malloc("cupy", 2 * MIB, 0);
  CHECK(tensor != NULL && vmm_torch_malloc(2 * MIB, 0, NULL) == NULL);
  vmm_buffer_info info = {.struct_size = sizeof info};
  OK(vmm_find(arena, array, &info));
  CHECK(strcmp(info.tag, "cupy") == 0);
  vmm_cupy_free(NULL, array, 0);
  CHECK(vmm_malloc(1) == NULL && vmm_last_error()->status == VMM_OUT_OF_MEMORY);
  OK(vmm_set_thread_tag(0, "plain"));
  void* plain = vmm_malloc(100);
  CHECK(plain != NULL && stats_of(arena, VMM_TAGS("plain")).live_bytes == 100);
  vmm_free(plain);
  vmm_free(plain);
  CHECK(vmm_last_error()->status == VMM_INVALID_ARGUMENT);
  OK(vmm_pause(arena, VMM_ALL_TAGS, NULL));
  vmm_torch_free(tensor, 2 * MIB, 0, NULL);
  CHECK(stats_of(arena, VMM_ALL_TAGS).live_buffers == 0);
}

typedef struct {
  int result;
  int releases;
} reader_state;

static int read_sevens(uint64_t offset, void* to, size_t size, void* user) {
  memset(to, offset >= 100 ? 7 : 0, size);
  return ((reader_state*)user)->result;
}

static void count_release(void* user) { ++((reader_state*)user)->releases; }

static void a_callback_backs_what_it_loaded(vmm_arena* arena) {
  reader_state state = {0};
  const vmm_file file = {sizeof file, "sevens", read_sevens, count_release, &state, false};
  void* data = filled(arena, "w", 2 * MIB, 1);
  const vmm_load_range range = {data, 2 * MIB, 100};
  CHECK(vmm_load_all(NULL, &file, &range, 1, NULL) == VMM_INVALID_ARGUMENT && state.releases == 1);
  if (!has_kernels(arena)) {
    CHECK(vmm_load_all(arena, &file, &range, 1, NULL) == VMM_UNAVAILABLE && state.releases == 2);
    return;
  }
  OK(vmm_load_all(arena, &file, &range, 1, NULL));

  vmm_report report = {.struct_size = sizeof report};
  OK(vmm_pause(arena, VMM_ALL_TAGS, &report));
  CHECK(report.kept_bytes == 2 * MIB && report.saved_bytes == 0);
  state.result = 5;
  CHECK(vmm_resume(arena, VMM_ALL_TAGS, NULL) == VMM_CANCELLED && vmm_last_error()->code == 5);
  state.result = 0;
  OK(vmm_resume(arena, VMM_ALL_TAGS, NULL));
  CHECK(byte_at(arena, data, 0) == 7 && state.releases == 1);
  CHECK(vmm_remove_tag(arena, "w") == VMM_INVALID_STATE);
  OK(vmm_deallocate(arena, data));
  CHECK(state.releases == 2);
  OK(vmm_remove_tag(arena, "w"));
}

static void a_tag_is_saved_ahead_released_moved_and_woken_by_range(vmm_arena* arena) {
  void* first = filled(arena, "w", 2 * MIB, 1);
  void* second = filled(arena, "w", 2 * MIB, 2);
  vmm_report report = {.struct_size = sizeof report};
  const bool saves_ahead = has_kernels(arena);
  CHECK(vmm_save_ahead(arena, VMM_ALL_TAGS, NULL, NULL) ==
        (saves_ahead ? VMM_OK : VMM_UNAVAILABLE));
  OK(vmm_release(arena, VMM_ALL_TAGS, 1, NULL, &report));
  CHECK(report.released_bytes == 2 * MIB && report.saved_bytes == (saves_ahead ? 0 : 2 * MIB));
  size_t moved = 0;
  OK(vmm_move_backups(arena, VMM_ALL_TAGS, VMM_STORAGE_DISK, &moved));
  CHECK(moved == (saves_ahead ? 4 : 2) * MIB && stats_of(arena, VMM_ALL_TAGS).backup_bytes == 0);

  const vmm_range order[] = {{second, 10}, {first, VMM_UNLIMITED}};
  vmm_transfer* transfer = NULL;
  const vmm_resume_options ordered = {
      .struct_size = sizeof ordered, .order = order, .order_count = 2};
  OK(vmm_resume_async_with(arena, VMM_ALL_TAGS, &ordered, &transfer));
  OK(vmm_transfer_block_range(transfer, NULL, second, 10));
  CHECK(byte_at(arena, second, 9) == 2);
  CHECK(vmm_transfer_block_range(transfer, NULL, second, 3 * MIB) == VMM_INVALID_ARGUMENT);
  OK(vmm_transfer_wait(transfer, NULL));
  vmm_transfer_destroy(transfer);

  const vmm_pause_options zero = {
      .struct_size = sizeof zero, .overrides_contents = true, .contents = VMM_CONTENTS_ZERO};
  OK(vmm_pause_with(arena, VMM_ALL_TAGS, &zero, NULL));
  OK(vmm_resume(arena, VMM_ALL_TAGS, NULL));
  CHECK(byte_at(arena, first, 0) == 0);
}

static void run_tests(void) {
  void (*const tests[])(vmm_arena*) = {each_kind_of_contents_comes_back,
                                       the_kernels_are_built_in,
                                       a_callback_backs_what_it_loaded,
                                       a_tag_is_saved_ahead_released_moved_and_woken_by_range,
                                       stream_ordered_memory_is_cached_until_trimmed,
                                       a_callback_can_cancel_a_pause,
                                       a_struct_of_another_release_is_refused,
                                       copies_refuse_paused_memory,
                                       bad_arguments_are_refused};
  for (size_t i = 0; i < sizeof tests / sizeof *tests; ++i) {
    vmm_arena* arena = open_arena(NULL);
    tests[i](arena);
    vmm_arena_destroy(arena);
  }
  a_swap_fits_a_quota_that_a_resume_does_not();
  a_tracer_gets_its_user();
}

int main(void) {
  return test_on_each_backend(run_tests, hooks_allocate_in_the_arena_of_the_process);
}
