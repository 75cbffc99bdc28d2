/* Offloading. It runs on the host, and again on the GPU if there is one. */

#include "support.h"

static void memory_moves_to_the_host_and_back(void) {
  vmm_arena* arena = open_arena(NULL);
  void* data = filled(arena, "experts", 4 * MIB, 1);
  vmm_report report = {.struct_size = sizeof report};
  OK(vmm_prepare_offload(arena, VMM_TAGS("experts"), VMM_UNLIMITED));
  OK(vmm_offload(arena, VMM_TAGS("experts"), VMM_UNLIMITED, &report));
  CHECK(report.offloaded_bytes == 4 * MIB && report.released_bytes == 4 * MIB);
  CHECK(stats_of(arena, NULL).resident_bytes == 0 && byte_at(arena, data, 0) == 1);
  OK(vmm_fill(arena, data, 2, 4 * MIB));

  const vmm_resume_options options = {.struct_size = sizeof options, .keep_offloaded = true};
  OK(vmm_pause(arena, VMM_ALL_TAGS, NULL));
  OK(vmm_resume_with(arena, VMM_ALL_TAGS, &options, NULL));
  CHECK(stats_of(arena, NULL).offloaded_bytes == 4 * MIB);
  OK(vmm_resume(arena, VMM_ALL_TAGS, NULL));
  CHECK(stats_of(arena, NULL).offloaded_bytes == 0 && byte_at(arena, data, 4 * MIB - 1) == 2);

  vmm_group* group = NULL;
  OK(vmm_group_create(&arena, 1, &group));
  OK(vmm_group_offload(group, VMM_ALL_TAGS, 1, &report));
  CHECK(report.offloaded_bytes == 4 * MIB);
  vmm_group_destroy(group);
  vmm_arena_destroy(arena);
}

static void ranges_move_in_chunks(void) {
  vmm_arena* arena = open_arena(NULL);
  const vmm_allocate_options options = {
      .struct_size = sizeof options, .offloaded_bytes = VMM_UNLIMITED, .chunk_size = 2 * MIB};
  void* data = NULL;
  OK(vmm_allocate_with(arena, 6 * MIB, "kv", &options, &data));
  CHECK(stats_of(arena, NULL).offloaded_bytes == 6 * MIB);
  OK(vmm_fill(arena, data, 3, 6 * MIB));

  const vmm_range middle = {(char*)data + 3 * MIB, 1};
  OK(vmm_resume_ranges(arena, &middle, 1, NULL));
  CHECK(stats_of(arena, NULL).resident_bytes == 2 * MIB);
  if (backend == VMM_HOST || strcmp(vmm_built_backend(), "cuda") == 0) {
    const void* view = NULL;
    size_t size = 0;
    OK(vmm_view_offloaded(arena, data, 6 * MIB, &view, &size));
    CHECK(size == 2 * MIB && *(const char*)view == 3);
    OK(vmm_view_offloaded(arena, middle.data, 1, &view, &size));
    CHECK(view == NULL && size == 0);
  }
  OK(vmm_offload_ranges(arena, &middle, 1, NULL));
  CHECK(stats_of(arena, NULL).resident_bytes == 0 && byte_at(arena, data, 3 * MIB) == 3);

  vmm_growable* growable = NULL;
  OK(vmm_growable_create(arena, 8 * MIB, 2 * MIB, "pages", &growable));
  OK(vmm_growable_commit_offloaded(growable, 2 * MIB, 2 * MIB));
  CHECK(stats_of(arena, VMM_TAGS("pages")).offloaded_bytes == 2 * MIB);
  vmm_growable_destroy(growable);
  vmm_arena_destroy(arena);
}

static void a_tag_overflows_its_quota(void) {
  vmm_quota* quota = NULL;
  OK(vmm_quota_create(0, NULL, &quota));
  vmm_arena* arena = open_arena(quota);
  vmm_tag_options options = {.struct_size = sizeof options, .overflow = true};
  OK(vmm_update(arena, "kv", &options, VMM_OPTION_OVERFLOW));
  OK(vmm_update(arena, "kv", NULL, VMM_OPTION_RETAIN));
  options.overflow = false;
  OK(vmm_get_options(arena, "kv", &options));
  CHECK(options.overflow);
  void* data = filled(arena, "kv", 2 * MIB, 4);
  CHECK(stats_of(arena, NULL).offloaded_bytes == 2 * MIB && byte_at(arena, data, 0) == 4);
  vmm_arena_destroy(arena);
  vmm_quota_destroy(quota);
}

static void mistakes_are_refused(void) {
  vmm_arena* arena = open_arena(NULL);
  void* data = filled(arena, "a", 2 * MIB, 1);
  const void* view = NULL;
  const vmm_range foreign = {&view, 1};
  const vmm_allocate_options odd = {.struct_size = sizeof odd, .chunk_size = 1};
  const vmm_allocate_options without_size = {.offloaded_bytes = 1};
  vmm_buffer* buffer = NULL;
  CHECK(vmm_offload(NULL, VMM_ALL_TAGS, 1, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_offload(arena, VMM_TAGS("b"), 1, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_offload_ranges(arena, NULL, 1, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_resume_ranges(arena, &foreign, 1, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_view_offloaded(arena, data, 1, &view, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_buffer_create_with(arena, 1, "a", &odd, &buffer) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_allocate_with(arena, 1, "a", &without_size, &data) == VMM_INVALID_ARGUMENT);
  CHECK(stats_of(arena, NULL).offloaded_bytes == 0 && stats_of(arena, NULL).live_buffers == 1);
  vmm_arena_destroy(arena);
}

static void test_backend(void) {
  vmm_arena* arena = open_arena(NULL);
  vmm_device_info device = {.struct_size = sizeof device};
  OK(vmm_device(arena, &device));
  vmm_arena_destroy(arena);
  CHECK(device.offloading || backend == VMM_GPU);
  if (!device.offloading) return;
  memory_moves_to_the_host_and_back();
  ranges_move_in_chunks();
  a_tag_overflows_its_quota();
  mistakes_are_refused();
}

int main(void) { return test_on_each_backend(test_backend, NULL); }
