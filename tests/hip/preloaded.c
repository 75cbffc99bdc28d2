/* A HIP program that knows nothing of vmm, to be run under torch_memory_saver's preload library. */

#include <hip/hip_runtime_api.h>
#include <stdbool.h>
#include <stdio.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == hipSuccess)

/* Null unless the library is preloaded. */
__attribute__((weak)) void tms_set_interesting_region(bool inside);
__attribute__((weak)) void tms_set_enable_cpu_backup(bool enable);
__attribute__((weak)) int tms_pause(const char* tag);
__attribute__((weak)) int tms_resume(const char* tag);

static const size_t size = (size_t)8 << 20;

static void check(bool holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\n", line, text);
  _Exit(1);
}

static void* filled(unsigned char value) {
  void* data = NULL;
  OK(hipMalloc(&data, size));
  OK(hipMemset(data, value, size));
  return data;
}

static unsigned char last_byte(const void* data) {
  unsigned char value = 0;
  OK(hipMemcpy(&value, (const char*)data + size - 1, 1, hipMemcpyDeviceToHost));
  return value;
}

static size_t free_bytes(void) {
  size_t free = 0;
  size_t total = 0;
  OK(hipMemGetInfo(&free, &total));
  return free;
}

int main(void) {
  CHECK(tms_pause != NULL);
  int devices = 0;
  OK(hipGetDeviceCount(&devices));
  OK(hipSetDevice(devices - 1));
  const size_t at_first = free_bytes();

  void* outside = filled(1);
  tms_set_enable_cpu_backup(true);
  tms_set_interesting_region(true);
  void* inside = filled(2);
  void* absurd = NULL;
  CHECK(hipMalloc(&absurd, (size_t)1 << 42) == hipErrorOutOfMemory);
  tms_set_interesting_region(false);
  CHECK(free_bytes() == at_first - 2 * size);

  CHECK(tms_pause(NULL) == 0);
  CHECK(free_bytes() == at_first - size);
  CHECK(last_byte(outside) == 1);
  CHECK(tms_resume(NULL) == 0);
  CHECK(last_byte(inside) == 2);

  OK(hipFree(inside));
  OK(hipFree(outside));
  CHECK(free_bytes() == at_first);
  return 0;
}
