/* Weight streaming. It runs on the host, and again on the GPU if there is one. */

#include "support.h"

#define LAYERS 3
#define LAYER_BYTES (2 * MIB)

/* Every byte of a layer is its number plus one. */
static int read_layers(uint64_t offset, void* to, size_t size, void* user) {
  (void)user;
  for (size_t i = 0; i < size; ++i) ((uint8_t*)to)[i] = (uint8_t)((offset + i) / LAYER_BYTES + 1);
  return 0;
}

static void count_release(void* user) { __atomic_add_fetch((int*)user, 1, __ATOMIC_SEQ_CST); }

static vmm_status create(vmm_arena* arena, const vmm_file* file, vmm_streamer** streamer) {
  static uint8_t first[LAYER_BYTES];
  memset(first, 1, sizeof first);
  vmm_layer_part parts[LAYERS];
  vmm_streamed_layer layers[LAYERS];
  for (size_t i = 0; i < LAYERS; ++i) {
    parts[i] = (vmm_layer_part){.size = LAYER_BYTES, .file = file, .file_offset = i * LAYER_BYTES};
    layers[i] = (vmm_streamed_layer){.size = LAYER_BYTES, .parts = &parts[i], .part_count = 1};
  }
  parts[0] = (vmm_layer_part){.size = LAYER_BYTES, .data = first};
  vmm_streaming_options options = VMM_STREAMING_OPTIONS_INIT;
  options.device_bytes = 0;
  options.speeds = (vmm_streaming_speeds){.link = 1e9, .unpack = 1e10, .file = 1e8};
  return vmm_streamer_create(arena, "weights", layers, LAYERS, &options, streamer);
}

typedef struct Model {
  vmm_arena* arena;
  vmm_streamer* streamer;
} Model;

static Model open_model(void) {
  const vmm_file file = {.struct_size = sizeof file, .path = "layers", .read = read_layers};
  Model opened = {open_arena(NULL), NULL};
  OK(create(opened.arena, &file, &opened.streamer));
  return opened;
}

static int check_a_pass(void* user) {
  const Model* m = user;
  for (size_t i = 0; i < LAYERS; ++i) {
    const void* data = NULL;
    vmm_layer_use* use = NULL;
    OK(vmm_streamer_data(m->streamer, i, &data));
    OK(vmm_streamer_use(m->streamer, NULL, i, &use));
    OK(vmm_synchronize(m->arena));
    CHECK(byte_at(m->arena, data, LAYER_BYTES - 1) == i + 1);
    OK(vmm_layer_use_end(use));
  }
  return 0;
}

static void layers_have_their_bytes_under_every_plan(void) {
  Model m = open_model();
  size_t count = 0;
  OK(vmm_streamer_layer_count(m.streamer, &count));
  vmm_streaming_stats stats = {.struct_size = sizeof stats};
  OK(vmm_streamer_stats(m.streamer, &stats));
  CHECK(count == LAYERS && stats.device_bytes == stats.least_device_bytes);
  CHECK(stats.speeds.link == 1e9 && stats.speeds.unpack == 1e10 && stats.speeds.file == 1e8);
  check_a_pass(&m);
  OK(vmm_pause(m.arena, VMM_ALL_TAGS, NULL));
  OK(vmm_resume(m.arena, VMM_ALL_TAGS, NULL));
  OK(vmm_streamer_tune(m.streamer, check_a_pass, &m));
  const double seconds[LAYERS] = {1, 2, 3};
  OK(vmm_streamer_set_layer_seconds(m.streamer, seconds, LAYERS));
  check_a_pass(&m);

  vmm_layer_use* use = NULL;
  OK(vmm_streamer_use_in_replay(m.streamer, NULL, &use));
  CHECK(vmm_streamer_set_budget(m.streamer, VMM_UNLIMITED, NULL) == VMM_INVALID_STATE);
  vmm_layer_use_end_quietly(use);
  OK(vmm_streamer_forget_graphs(m.streamer));
  const size_t no_host_bytes = 0;
  OK(vmm_streamer_set_budget(m.streamer, VMM_UNLIMITED, &no_host_bytes));
  vmm_layer_place place = VMM_LAYER_PLACE_FILE;
  OK(vmm_streamer_place(m.streamer, 1, &place));
  CHECK(place == VMM_LAYER_PLACE_RESIDENT);
  check_a_pass(&m);
  vmm_streamer_destroy(m.streamer);
  CHECK(stats_of(m.arena, NULL).live_buffers == 0);
  vmm_arena_destroy(m.arena);
}

static void a_use_outlives_its_streamer_and_that_its_arena(void) {
  const Model m = open_model();
  vmm_arena_destroy(m.arena);
  vmm_layer_use* use = NULL;
  OK(vmm_streamer_use(m.streamer, NULL, 2, &use));
  uint8_t value = 0;
  OK(vmm_streamer_read(m.streamer, &value, 1, 5, 1));
  CHECK(value == 2);
  vmm_streamer_destroy(m.streamer);
  OK(vmm_layer_use_end(use));
}

static void a_file_that_parts_share_is_released_once(void) {
  int releases = 0;
  const vmm_file file = {.struct_size = sizeof file,
                         .path = "layers",
                         .read = read_layers,
                         .release = count_release,
                         .user = &releases};
  vmm_streamer* streamer = NULL;
  CHECK(create(NULL, &file, &streamer) == VMM_INVALID_ARGUMENT && releases == 1);
  vmm_arena* arena = open_arena(NULL);
  OK(create(arena, &file, &streamer));
  vmm_streamer_destroy(streamer);
  vmm_arena_destroy(arena);
  CHECK(releases == 2);
}

static int cancel(void* user) {
  (void)user;
  return 7;
}

static void mistakes_are_refused(void) {
  Model m = open_model();
  vmm_layer_use* use = NULL;
  vmm_streamer* other = NULL;
  const vmm_streamed_layer without_parts = {.size = 1, .part_count = 1};
  CHECK(vmm_streamer_create(m.arena, "a", NULL, 1, NULL, &other) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_create(m.arena, "a", &without_parts, 1, NULL, &other) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_use(NULL, NULL, 0, &use) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_use(m.streamer, NULL, LAYERS, &use) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_use(m.streamer, NULL, 0, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_read(m.streamer, NULL, 0, 0, 1) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_set_layer_seconds(m.streamer, NULL, LAYERS) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_tune(m.streamer, NULL, NULL) == VMM_INVALID_ARGUMENT);
  CHECK(vmm_streamer_tune(m.streamer, cancel, NULL) == VMM_CANCELLED);
  CHECK(vmm_last_error()->code == 7);
  CHECK(vmm_layer_use_end(NULL) == VMM_INVALID_ARGUMENT);
  check_a_pass(&m);
  vmm_streamer_destroy(m.streamer);
  vmm_arena_destroy(m.arena);
}

static void test_backend(void) {
  layers_have_their_bytes_under_every_plan();
  a_use_outlives_its_streamer_and_that_its_arena();
  a_file_that_parts_share_is_released_once();
  mistakes_are_refused();
}

int main(void) { return test_on_each_backend(test_backend, NULL); }
